"""Members and commits against their targets: `python -m benchmarks.population`."""

import argparse
import asyncio
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.engine import PROBE
from benchmarks.timing import interleave, ratios, report, report_mean
from tests.support import tiny_models
from tests.support.data import SMOLLM2
from tests.support.server import INSPECTED, ONE_PROCESS, Server

NUM_MEMBERS = 32
PROMPT_TOKENS, MAX_TOKENS = 4, 8
MEMBERS = ["--enable-perturb", f"--perturb-members={NUM_MEMBERS}"]
# The size of a generation, and of its step, that es-at-scale has by default.
NUM_TERMS, STEP = 30, 5e-4


def ask_all(server: Server, bodies: Iterator[dict[str, Any]], at_once: int) -> None:
    async def client(session: aiohttp.ClientSession) -> None:
        for body in bodies:
            async with session.post("/v1/completions", json=body) as reply:
                await reply.read()

    async def clients() -> None:
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            await asyncio.gather(*(client(session) for _ in range(at_once)))

    asyncio.run(clients())


class Benchmark:
    def __init__(self, args: argparse.Namespace, server_args: list[str]) -> None:
        self.args = args
        self.server_args = server_args
        self.rng = random.Random(0)
        self.seeds = count()

    def server(self, *flags: str) -> Server:
        """Compiled, and with upstream's threads, as users run it."""
        command = ["vllm", "serve", self.args.model, *flags, "--max-model-len=1024"]
        command += [f"--max-num-seqs={NUM_MEMBERS}", "--kv-cache-memory-bytes=1G"]
        command += ["--max-num-batched-tokens=512", *self.server_args]
        return Server(
            self.args.model, command=command, env=INSPECTED, shared_cores=False
        )

    @contextmanager
    def tiny_server(self, *flags: str) -> Iterator[Server]:
        with tempfile.TemporaryDirectory() as folder:
            model = tiny_models.save("qwen3", Path(folder, "model"))
            env = INSPECTED | ONE_PROCESS
            with Server(model, *flags, *self.server_args, env=env) as server:
                yield server

    def member(self) -> str:
        return f"base@seed={next(self.seeds)},sigma=0.001"

    def prompt(self, length: int) -> list[int]:
        return self.rng.choices(range(100, 200), k=length)

    def generation(self, **fields: int) -> list[dict[str, Any]]:
        scores = [self.rng.gauss(0, 1) for _ in range(NUM_TERMS)]
        return [
            {"seed": next(self.seeds), "sigma": STEP * abs(score) / NUM_TERMS}
            | {"negate": score < 0, **fields}
            for score in scores
        ]

    def speed(self) -> None:
        """A batch of members, against a plain one on a server that has no members."""
        flags = ["--enable-poc", "--poc-step-tokens=128", PROBE]
        with self.server(*flags) as plain, self.server(*flags, *MEMBERS) as ours:
            self._speed(plain, ours)

    def _speed(self, plain: Server, ours: Server) -> None:
        cpu_seconds = defaultdict(list)
        artifacts = {}

        def batch(server: Server, name: Callable[[], str]) -> None:
            bodies = (
                server.completion(self.prompt(PROMPT_TOKENS), MAX_TOKENS, model=name())
                for _ in range(NUM_MEMBERS)
            )
            ask_all(server, bodies, NUM_MEMBERS)

        def mine(server: Server) -> None:
            artifacts[server] = server.generate([0, 1], seq_len=128)

        def timed(name: str, work: Any, server: Server, *args: Any) -> Any:
            def case() -> None:
                server.rpc("watch_cpu")
                work(server, *args)
                cpu_seconds[name].append(float(server.rpc("cpu_seconds")))

            return name, case

        cases = [
            timed("plain", batch, plain, lambda: plain.model),
            timed("members", batch, ours, self.member),
            timed("the base", batch, ours, lambda: ours.model),
            timed("plain mining", mine, plain),
            timed("mining", mine, ours),
        ]
        # An engine spins for a while after its last step.
        wall = interleave(dict(cases), self.args.rounds, rest=1)
        cpu = {name: values[1:] for name, values in cpu_seconds.items()}
        print(f"{NUM_MEMBERS} prompts of {PROMPT_TOKENS} tokens, and {MAX_TOKENS} more")
        for title, seconds in [("elapsed time", wall), ("the worker's CPU time", cpu)]:
            print(f"By {title}")
            rates = [NUM_MEMBERS * MAX_TOKENS / each for each in seconds["plain"]]
            report("plain", rates, "tokens/s")
            for name, other, target in [
                ("members", "plain", "0.9"),
                ("members", "the base", "0.9"),
                ("the base", "plain", "1.0"),
                ("mining", "plain mining", "1.0"),
            ]:
                speeds = ratios(seconds[other], seconds[name])
                report_mean(f"{name} / {other}", speeds, target)
        print(
            "The two servers' artifacts are equal:", artifacts[plain] == artifacts[ours]
        )

    def version(self) -> None:
        """Reading it while a long answer is being made, which a switch waits for."""
        with self.tiny_server(*MEMBERS) as server:
            self._version(server)

    def _version(self, server: Server) -> None:
        body = server.completion(self.prompt(PROMPT_TOKENS), 900, stream=True)
        cases: dict[str, Callable[[], object]] = {
            "the version": lambda: server.get("/perturbation/version").json(),
            "an empty commit": lambda: server.ok("/commit", {"terms": []}),
            "upstream's /weight_info": lambda: server.get("/weight_info").json(),
        }
        with server.post("/v1/completions", body, stream=True) as stream:
            next(lines := stream.iter_lines())
            seconds = interleave(cases, self.args.rounds)
            assert server.metric("vllm:num_requests_running") == 1
            lines.close()
        for name, values in seconds.items():
            report(name, [1e3 * value for value in values], "ms")

    def kept(self) -> None:
        """The share of its update that one layer keeps in bfloat16."""
        from tests.perturb import loaded, low_rank
        from vllm.perturb.state import Term, steps_of

        run = [self.generation(rank=1) for _ in range(self.args.generations)]
        terms = [term for terms in run for term in terms]
        intended: dict[str, Any] = {}
        settings: dict[str, Any] = {"include": ["*layers.1.*_proj.weight"]}
        print(f"After {len(run)} generations of {NUM_TERMS} terms")
        with loaded.one_rank(self.args.model):
            for kind in ("float32", "stochastic"):
                settings["commits"] = kind
                model = loaded.Loaded(self.args.model, "bfloat16", **settings)
                before = model.read(model.coverage.touched)
                model.fold([steps_of([Term(**t) for t in each]) for each in run], kind)
                intended = intended or {
                    name: low_rank.noise(name, tensor.shape, terms)
                    for name, tensor in before.items()
                }
                kept, error = low_rank.kept(before, model.read(before), intended)
                report(f"{kind}: kept", [100 * kept], "%", "99")
                report(f"{kind}: error", [error], "updates")

    def memory(self) -> None:
        """Each member is asked once, with a prompt that fills a block of the cache."""
        flags = [*MEMBERS, f"--max-num-seqs={NUM_MEMBERS}", "--block-size=32"]
        with self.tiny_server(*flags) as server:
            self._memory(server)

    def _memory(self, server: Server) -> None:
        root, size = psutil.Process(server.process.pid), self.args.members // 10
        print(f"{'members':>9}{'MB resident':>13}{'metric series':>15}{'seconds':>9}")
        start = time.monotonic()
        for part in range(1, 11):
            bodies = (
                server.completion(self.prompt(32), 1, model=self.member())
                for _ in range(size)
            )
            ask_all(server, bodies, 2 * NUM_MEMBERS)
            held = sum(p.memory_info().rss for p in [root, *root.children(True)]) / 1e6
            lines = server.get("/metrics").text.splitlines()
            series = sum(not line.startswith("#") for line in lines)
            seconds = time.monotonic() - start
            print(f"{part * size:9}{held:13.1f}{series:15}{seconds:9.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to vllm serve.", allow_abbrev=False
    )
    parser.add_argument("what", choices=["speed", "version", "kept", "memory"])
    parser.add_argument("--model", default=SMOLLM2["model"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--generations", type=int, default=100, help="For kept.")
    parser.add_argument("--members", type=int, default=100_000, help="For memory.")
    args, server_args = parser.parse_known_args()
    getattr(Benchmark(args, server_args), args.what)()


if __name__ == "__main__":
    main()
