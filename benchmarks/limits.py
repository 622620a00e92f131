"""What a request at each of the fork's limits costs the API server.

    python -m benchmarks.limits

It starts its own server on loopback, with a tiny model. For each request it prints:

hold    the most CPU time that the API server spent while one call of /health waited.
        Unlike the wait itself, that hardly depends on what else the machine runs.
memory  how far the server's resident memory rose, and that over the body's size.

Work that is accepted is cancelled after a few seconds. It needs Linux.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

from tests.support import tiny_models
from tests.support.client import POW
from tests.support.server import ONE_PROCESS, Server
from vllm.fork.bodies import MAX_CONTAINERS, MAX_PIECE_BYTES
from vllm.perturb.state import MAX_TERMS
from vllm.poc.service.schemas import MAX_NONCES, MAX_POINTS
from vllm.tinker.schemas import MAX_CHUNKS, MAX_SAMPLES

LONGEST_HOLD = 0.5
WATCH_SECONDS = 3
FLAGS = ["--enable-poc", "--enable-perturb", "--enable-tinker", "--max-num-seqs=256"]
# Freed blocks go back to the system, so that a case does not reuse the last one's.
PROMPT_FREES = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}

Case = tuple[str, str, list[Any]]
"""A title, a path, and the bodies that are sent at once."""


def _keys(count: int) -> dict[str, int]:
    return {f"k{index}": 0 for index in range(count)}


def poc_cases(server: Server) -> Iterator[Case]:
    def validation(count: int, answer: dict[str, Any], **fields: Any) -> list[Any]:
        nonces = list(range(count))
        given = {"artifacts": [{"nonce": nonce} | answer for nonce in nonces]}
        return [server.body(nonces=nonces, validation=given, **fields)]

    def junk(value: Any) -> list[Any]:
        return [server.body(nonces=[], junk=value)]

    path = f"{POW}/generate"
    yield "100,000 nonces", path, [server.body(nonces=list(range(MAX_NONCES)))]
    yield "100,000 vectors", path, validation(MAX_NONCES, {"vector_b64": "A" * 32})
    for steps in (257, MAX_POINTS // MAX_NONCES):
        count = min(MAX_NONCES, MAX_POINTS // steps)
        points = {"vector_b64": "", "k_points_steps": [n % 16 for n in range(steps)]}
        bodies = validation(count, points, decode=True, max_tokens=steps - 1)
        yield f"{count:,} trajectories", path, bodies
    for count in (150_000, 300_000):
        yield f"{count:,} unknown params", path, [server.body(params=_keys(count))]
    for title, item, size in [
        ("zeros", 0, 2),
        ("floats", 0.12345678, 11),
        ("long integers", 10**4000, 4002),
    ]:
        piece = [item] * (MAX_PIECE_BYTES // size - 1000)
        yield f"arrays of {title}", path, junk(dict.fromkeys("abcd", piece))
    yield "400,000 arrays", path, junk([[1234567, 12345678]] * (MAX_CONTAINERS - 10))


def tinker_cases(server: Server) -> Iterator[Case]:
    def sample(chunks: list[list[int]], **fields: Any) -> dict[str, Any]:
        prompt = {"chunks": [{"tokens": tokens} for tokens in chunks]}
        return {"prompt": prompt, "sampling_params": {"max_tokens": 8}} | fields

    for count in (MAX_CHUNKS, 200_000):
        yield f"{count:,} one-token chunks", "/sample", [sample([[5]] * count)]
    yield "3,000,000 tokens", "/sample", [sample([[123456] * 1_000_000] * 3)]
    session = server.ok("/api/v1/create_session")["session_id"]
    common = sample([[5] * 500], num_samples=MAX_SAMPLES)
    common["sampling_session_id"] = f"{session}:0:{server.model}"
    bodies = [common | {"seq_id": index} for index in range(8)]
    yield "8 times 1,024 samples", "/api/v1/asample", bodies
    server.ok(f"/api/v1/sessions/{session}/finish")


def perturb_cases(_: Server) -> Iterator[Case]:
    for count in (90_000, 300_000):
        yield f"{count:,} unknown keys", "/perturb", [_keys(count)]
    terms = [{"seed": seed, "sigma": 0} for seed in range(MAX_TERMS)]
    yield "4,096 terms", "/perturbation", [terms]


def _bytes_of(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def measure(server: Server, title: str, path: str, bodies: list[Any]) -> float:
    """Prints a row, and returns the hold."""
    pid = server.process.pid
    process = psutil.Process(pid)
    texts = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]
    method = "PUT" if path == "/perturbation" else "POST"

    def send(text: bytes) -> int:
        headers = {"Content-Type": "application/json"}
        url = server.url + path
        return requests.request(method, url, data=text, headers=headers).status_code

    def probe() -> float:
        before = sum(process.cpu_times()[:2])
        server.get("/health")
        return sum(process.cpu_times()[:2]) - before

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    resident, hold = _bytes_of(pid, "VmRSS"), 0.0
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = [pool.submit(send, text) for text in texts]
        while not all(reply.done() for reply in replies):
            hold = max(hold, probe())
    status = replies[0].result()
    deadline = time.monotonic() + WATCH_SECONDS * (status == 200)
    while time.monotonic() < deadline:
        hold = max(hold, probe())
    rise, size = _bytes_of(pid, "VmHWM") - resident, sum(map(len, texts))
    server.stop()
    print(
        f"{title:<26}{path:<22}{status:>6}{size / 1e6:>8.2f}{hold:>8.2f}"
        f"{rise / 1e6:>8.0f}{rise / size:>8.1f}",
        flush=True,
    )
    return hold


GROUPS: dict[str, Callable[[Server], Iterator[Case]]] = {
    "perturb": perturb_cases,
    "poc": poc_cases,
    "tinker": tinker_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.save("qwen3", Path(folder, "model"))
        with Server(model, *FLAGS, env=ONE_PROCESS | PROMPT_FREES) as server:
            print(f"{'':<48}status      MB  hold s  memory   times")
            holds = [
                measure(server, *case)
                for name in args.only
                for case in GROUPS[name](server)
            ]
    sys.exit(0 if max(holds) < LONGEST_HOLD else "A request held the server too long.")


if __name__ == "__main__":
    main()
