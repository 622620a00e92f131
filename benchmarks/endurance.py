"""One round of a million nonces, whose memory, rate and metrics must stay flat.

    python -m benchmarks.endurance

It starts its own server and receiver on loopback. The receiver refuses, stalls and
restarts in turn. The model is tiny and a nonce is one token, so that what is measured
is the bookkeeping. The rate is per second of the server's CPU time, which other work on
the machine moves little.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

from tests.support import tiny_models
from tests.support.receiver import Receiver
from tests.support.server import ONE_PROCESS, Server

NUM_READINGS = 20
MOST_GROWTH_MB, LEAST_RATE = 20, 0.85
FLAGS = [
    "--enable-poc",
    "--poc-callback-interval=1",
    "--poc-callback-timeout=3",
    "--max-num-seqs=256",
    "--block-size=32",
]


class Reading(NamedTuple):
    num_mined: int
    cpu_seconds: float
    megabytes: float
    num_files: int
    num_series: int

    @classmethod
    def of(cls, server: Server) -> "Reading":
        root = psutil.Process(server.process.pid)
        processes = [root, *root.children(recursive=True)]
        metrics = server.get("/metrics").text.splitlines()
        return cls(
            server.num_mined(),
            sum(sum(p.cpu_times()[:2]) for p in processes),
            sum(p.memory_info().rss for p in processes) / 1e6,
            sum(p.num_fds() for p in processes),
            sum(line.startswith("vllm:") for line in metrics),
        )


def faults(receiver: Receiver) -> Iterator[None]:
    """Each turn lasts five seconds, and one in four is a fault."""
    for fault in cycle(["refuses", "stalls", "is down"]):
        for _ in range(3):
            time.sleep(5)
            yield None
        if fault == "refuses":
            receiver.status = 503
        elif fault == "stalls":
            receiver.answering.clear()
        else:
            receiver.stop()
        time.sleep(5)
        receiver.status = 200
        receiver.answering.set()
        if fault == "is down":
            receiver.start()
        yield None


def mine(server: Server, receiver: Receiver, num_nonces: int) -> bool:
    readings: list[Reading] = []
    received = np.zeros(2 * num_nonces + 1_000_000, bool)

    def collect() -> None:
        while receiver.posts:
            if (post := receiver.posts.pop()).status == 200:
                received[[each["nonce"] for each in post.body["artifacts"]]] = True

    print(*Reading._fields, sep="\t")
    with server.mining(url=receiver.url, seq_len=1, batch_size=0):
        for _ in faults(receiver):
            collect()
            if server.num_mined() * NUM_READINGS >= num_nonces * (len(readings) + 1):
                readings.append(Reading.of(server))
                print(*(f"{x:.0f}" for x in readings[-1]), sep="\t", flush=True)
            if len(readings) == NUM_READINGS:
                break
    time.sleep(5)
    collect()

    # The first quarter warms up. The second is compared with the last.
    quarter = NUM_READINGS // 4
    early, late = readings[quarter : 2 * quarter], readings[-quarter:]
    first, last = (
        (part[-1].num_mined - part[0].num_mined)
        / (part[-1].cpu_seconds - part[0].cpu_seconds)
        for part in (early, late)
    )
    growth = median(r.megabytes for r in late) - median(r.megabytes for r in early)
    new_series = late[-1].num_series - early[0].num_series
    num_lost = int(server.metric("vllm:poc_nonces_total")) - int(received.sum())
    print(f"nonces per CPU second: {first:.0f} early, {last:.0f} late")
    print(f"memory: {growth:+.1f} MB; new series: {new_series}; lost: {num_lost}")
    is_flat = growth < MOST_GROWTH_MB and last > LEAST_RATE * first
    return is_flat and not new_series and not num_lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nonces", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.save("qwen3", Path(folder, "model"))
        with Receiver() as receiver, Server(model, *FLAGS, env=ONE_PROCESS) as server:
            passed = mine(server, receiver, args.nonces)
    sys.exit(0 if passed else "A target was missed.")


if __name__ == "__main__":
    main()
