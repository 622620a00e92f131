"""How long a waited-for job takes beside a decode round, with and without busy chat.

    python -m benchmarks.prompt_jobs

It starts its own server on loopback, with a tiny model and the default priority. The
node manager gives up on a call after 60 s.
"""

import argparse
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import requests

from tests.support import tiny_models
from tests.support.client import POW
from tests.support.receiver import wait_until
from tests.support.server import ONE_PROCESS, UNCHECKED, Server

NUM_SLOTS, PATIENCE_SECONDS, NUM_JOBS = 16, 60, 3
SHAPE = {"scheme": "decode", "seq_len": 32, "max_tokens": 32}


def time_jobs(server: Server, beside: str) -> float:
    """The slowest job's seconds. A job that times out ends the series."""
    seconds = []
    body = server.body(nonces=[0, 1, 2, 3], wait=True, block_hash="job", **SHAPE)
    for _ in range(NUM_JOBS):
        start = time.monotonic()
        with suppress(requests.Timeout):
            reply = server.post(f"{POW}/generate", body, timeout=PATIENCE_SECONDS)
            reply.raise_for_status()
        seconds.append(time.monotonic() - start)
        if seconds[-1] >= PATIENCE_SECONDS:
            break
    print(f"beside {beside}:", *(f"{each:.1f} s" for each in seconds), flush=True)
    return max(seconds)


def measure(server: Server) -> float:
    done = threading.Event()

    def chat(index: int) -> None:
        while not done.is_set():
            server.greedy([10 + index, 20, 30], 24 + index)

    time_jobs(server, "nothing")
    with server.mining(batch_size=0, **SHAPE), ThreadPoolExecutor(NUM_SLOTS) as pool:
        wait_until(server.num_mined, 300)
        time_jobs(server, "a round")
        clients = [pool.submit(chat, index) for index in range(NUM_SLOTS)]
        try:
            wait_until(lambda: server.metric("vllm:request_success_total"), 300)
            slowest = time_jobs(server, "a round and chat in every slot")
        finally:
            done.set()
        for client in clients:
            client.result()
    return slowest


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to the server."
    )
    _, flags = parser.parse_known_args()
    flags += ["--enable-poc", f"--max-num-seqs={NUM_SLOTS}"]
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.save("qwen3", Path(folder, "model"))
        with Server(model, *flags, env=ONE_PROCESS | UNCHECKED) as server:
            slowest = measure(server)
    sys.exit(0 if slowest < PATIENCE_SECONDS / 2 else "A target was missed.")


if __name__ == "__main__":
    main()
