"""Rounds, jobs, stops and chat at once, against a receiver that fails and restarts.

    python -m benchmarks.soak

It starts its own server and receiver on loopback, and stops by itself. The model is a
tiny random one, so that the service and not the matmul is what works hard.
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import tiny_models
from tests.support.client import POW
from tests.support.receiver import Receiver, wait_until
from tests.support.server import Server

PHASE_SECONDS = 2.0
SLOWEST_ALLOWED = 0.5
PROMPTS = [[10 + index, 20, 30, 40 + 7 * index] for index in range(8)]
FLAGS = [
    "--enable-poc",
    "--poc-share=0.4",
    "--poc-callback-interval=0.5",
    "--poc-callback-timeout=1",
    "--poc-result-ttl=10",
    "--max-num-seqs=16",
]


class Soak:
    def __init__(self, server: Server, receiver: Receiver) -> None:
        self.server = server
        self.receiver = receiver
        self.answers = [server.greedy(prompt, 16) for prompt in PROMPTS]
        self.honest = server.generate(range(8))
        self.counts: Counter[str] = Counter()
        self.slowest = {"/health": 0.0, f"{POW}/status": 0.0}
        self.owed_votes: list[str] = []
        self._lock = threading.Lock()
        self._done = threading.Event()

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def chat(self, rng: random.Random) -> None:
        index = rng.randrange(len(PROMPTS))
        changed = self.server.greedy(PROMPTS[index], 16) != self.answers[index]
        self.count("chat answers")
        self.count("chat answers changed", changed)

    def validate(self, rng: random.Random) -> None:
        body = self.server.body(
            nonces=list(range(8)),
            validation={"artifacts": self.honest},
            url=self.receiver.url,
            wait=rng.random() < 0.5,
        )
        reply = self.server.post(f"{POW}/generate", body)
        if reply.status_code == 409:
            result = {"status": "cancelled"}
        else:
            reply.raise_for_status()
            result = reply.json()
        if result["status"] == "queued":
            result = self.server.result(result["request_id"])
            if result["status"] == "completed":
                self.owed_votes.append(result["request_id"])
        self.count(f"jobs {result['status']}")
        self.count("honest nonces accused", int(result.get("n_mismatch", 0)))

    def probe(self, _: random.Random) -> None:
        for path in self.slowest:
            start = time.perf_counter()
            self.server.get(path).raise_for_status()
            self.slowest[path] = max(self.slowest[path], time.perf_counter() - start)

    def repeat(self, action: Callable[[random.Random], None], seed: int) -> None:
        rng = random.Random(seed)
        while not self._done.wait(rng.uniform(0.05, 0.3)):
            action(rng)

    def one_round(self, height: int) -> None:
        receiver = self.receiver
        with self.server.mining(
            block_hash=f"block {height}", block_height=height, url=receiver.url
        ):
            time.sleep(PHASE_SECONDS)
            receiver.status = 503
            time.sleep(PHASE_SECONDS)
            receiver.answering.clear()
            time.sleep(PHASE_SECONDS)
            receiver.stop()
            time.sleep(PHASE_SECONDS)
            receiver.status = 200
            receiver.start()
            time.sleep(PHASE_SECONDS)
            mined = self.server.num_mined()
        time.sleep(2 * PHASE_SECONDS)  # Queued jobs run between rounds.
        batches = [
            b for b in receiver.accepted("/generated") if b["block_height"] == height
        ]
        received = {
            artifact["nonce"] for batch in batches for artifact in batch["artifacts"]
        }
        self.count("artifacts received", len(received))
        self.count("artifacts lost", max(0, mined - len(received)))

    def megabytes(self) -> float:
        root = psutil.Process(self.server.process.pid)
        return (
            sum(p.memory_info().rss for p in [root, *root.children(recursive=True)])
            / 1e6
        )

    def lost_votes(self) -> int:
        cast = {body["request_id"] for body in self.receiver.accepted("/validated")}
        return len(set(self.owed_votes) - cast)

    def run(self, load: int, num_rounds: int) -> bool:
        actions = [self.probe, *[self.chat, self.chat, self.validate] * load]
        memory = []
        with ThreadPoolExecutor(len(actions)) as pool:
            futures = [
                pool.submit(self.repeat, a, seed) for seed, a in enumerate(actions)
            ]
            try:
                for height in range(num_rounds):
                    self.one_round(height)
                    memory.append(self.megabytes())
            finally:
                self._done.set()
            for future in futures:
                future.result()
        with suppress(AssertionError):
            wait_until(lambda: not self.lost_votes())
        self.count("votes lost", self.lost_votes())
        self.count(
            "artifacts lost",
            int(self.server.metric("vllm:poc_artifacts_dropped_total")),
        )

        print(
            f"Load x{load}: {2 * load} chat and {load} job clients, {num_rounds} rounds"
        )
        for name, value in sorted(self.counts.items()):
            print(f"  {name}: {value}")
        for path, seconds in self.slowest.items():
            print(f"  slowest {path}: {seconds:.3f} s")
        print("  MB resident after each round:", *(f"{value:.0f}" for value in memory))
        faults = ["artifacts lost", "votes lost", "chat answers changed", "jobs failed"]
        return (
            not any(self.counts[name] for name in [*faults, "honest nonces accused"])
            and max(self.slowest.values()) < SLOWEST_ALLOWED
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="at each load, 14 s each")
    parser.add_argument("--loads", type=int, nargs="+", default=[1, 10])
    args = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.save("qwen3", Path(folder, "model"))
        for load in args.loads:
            with Receiver() as receiver, Server(model, *FLAGS) as server:
                passed &= Soak(server, receiver).run(load, args.rounds)
    sys.exit(0 if passed else "A target was missed.")


if __name__ == "__main__":
    main()
