"""Mining and chat through HTTP, against their limits: `python -m benchmarks.engine`."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from transformers import AutoConfig

from benchmarks.timing import interleave, ratios, report, report_mean
from tests.support import tiny_models
from tests.support.data import ROOT, SMOLLM2
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED, INTERPRETED, Server

PROBE = "--worker-extension-cls=benchmarks.probe.Probe"


def flops_per_nonce(model: str, seq_len: int) -> float:
    """Of a dense decoder's linear layers and its causal attention."""
    config = AutoConfig.from_pretrained(model)
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    weights = config.hidden_size * (
        2 * queries + 2 * keys + 3 * config.intermediate_size
    )
    return 2 * config.num_hidden_layers * seq_len * (weights + queries * seq_len)


class Benchmark:
    def __init__(self, args: argparse.Namespace, server_args: list[str]) -> None:
        self.args = args
        self.server_args = server_args
        self.rng = random.Random(0)

    def server(self, *flags: str, bin_dir: Path | None = None) -> Server:
        """With upstream's defaults for compilation and threads, as users run it."""
        command = ["vllm", "serve", self.args.model, *flags]
        command += [
            "--max-model-len=2048",
            "--max-num-seqs=16",
            "--kv-cache-memory-bytes=1G",
        ]
        # Chat's steps are as large as PoC's, and no prompt finds a cached prefix.
        command += [f"--max-num-batched-tokens={self.args.step_tokens}"]
        command += ["--no-enable-prefix-caching", *self.server_args]
        if "--enable-poc" in flags:
            command.append(f"--poc-step-tokens={self.args.step_tokens}")
        return Server(
            self.args.model,
            command=command,
            env=INSPECTED,
            bin_dir=bin_dir,
            shared_cores=False,
        )

    def complete(
        self, server: Server, count: int, length: int, max_tokens: int
    ) -> None:
        prompts = [self.rng.choices(range(100, 200), k=length) for _ in range(count)]
        server.ok("/v1/completions", server.completion(prompts, max_tokens))

    def mining(self) -> None:
        with self.server("--enable-poc", PROBE) as server:
            for seq_len in (256, 1024):
                self._mining_at(server, seq_len)
            print("A round at seq_len 256")
            server.rpc("use_worker", "ours")
            with server.mining(seq_len=256):
                shares = [self._idle_share(server) for _ in range(3)]
            report("engine idle", shares, "%", "under 1")

    def _idle_share(self, server: Server) -> float:
        server.rpc("watch_time")
        goal = server.num_mined() + 2 * self.args.tokens // 256
        wait_until(lambda: server.num_mined() >= goal, 600)
        return 100 * float(server.rpc("idle_share"))

    def _mining_at(self, server: Server, seq_len: int) -> None:
        count = self.args.tokens // seq_len
        print(f"{count} nonces of seq_len {seq_len}")
        peaks = []

        def mine(worker: str) -> None:
            server.rpc("use_worker", worker)
            server.generate(range(count), seq_len=seq_len, batch_size=0)

        def prefill() -> None:
            server.rpc("use_worker", "ours")  # The same overhead as the others.
            self.complete(server, count, seq_len, 1)

        cases: dict[str, Callable[[], object]] = {
            "baseline": partial(mine, "baseline"),
            "ours": partial(mine, "ours"),
            "plain prefill": prefill,
            "matmul": lambda: peaks.append(float(server.rpc("matmul_rate"))),
        }
        seconds = interleave(cases, self.args.rounds)
        for name in ("baseline", "plain prefill", "ours"):
            report(name, [count / value for value in seconds[name]], "/s")
        ours = seconds["ours"]
        report("ours / baseline", ratios(seconds["baseline"], ours), "x")
        report(
            "ours / plain prefill", ratios(seconds["plain prefill"], ours), "x", "1.0"
        )
        rates = [count * flops_per_nonce(self.args.model, seq_len) / s for s in ours]
        report("matmul rate", [peak / 1e9 for peak in peaks[1:]], "GFLOP/s")
        report("ours / matmul rate", ratios(rates, peaks[1:]), "x", "0.9")

    def plain(self) -> None:
        """Many short rounds, on the worker's CPU clock, which resolves about 1%."""
        count, steps = 4, 4
        chain = {"decode": True, "seq_len": 2, "max_tokens": steps}
        with self.server("--enable-poc", PROBE) as server:
            server.rpc("watch_cpu")
            pairs: dict[str, dict[str, Callable[[], object]]] = {
                "prefill": {
                    "ours": partial(server.generate, [0], seq_len=self.args.tokens),
                    "plain": partial(self.complete, server, 1, self.args.tokens, 1),
                },
                "decoding": {
                    "ours": partial(server.generate, range(count), **chain),
                    "plain": partial(self.complete, server, count, 2, steps + 1),
                },
            }
            for name, cases in pairs.items():
                seconds = interleave(
                    cases,
                    self.args.rounds,
                    clock=lambda: float(server.rpc("cpu_seconds")),
                )
                quotients = ratios(seconds["plain"], seconds["ours"])
                target = "1.02" if name == "prefill" else "1.0"
                report_mean(f"mining / plain {name}", quotients, target)

    def profile(self) -> None:
        with self.server("--enable-poc", PROBE) as server:
            for seq_len in (256, 1024):
                server.generate([0], seq_len=seq_len)
                server.rpc("start_op_profile")
                server.generate(range(4 * self.args.tokens // seq_len), seq_len=seq_len)
                result = server.rpc("op_profile")
                total = sum(result["ops"].values())
                print(
                    f"seq_len {seq_len}: {total:.2f} s, {result['faults']} page faults"
                )
                for name, seconds in Counter(result["ops"]).most_common(8):
                    print(f"  {100 * seconds / total:5.1f}%  {name[:70]}")

    def _versus(
        self,
        servers: dict[str, Server],
        work: Callable[[Server], object],
        amount: int,
        target: str,
    ) -> None:
        first, second = servers
        with servers[first], servers[second]:
            cases = {name: partial(work, server) for name, server in servers.items()}
            # A worker spins for a second after its last step, on the other's core.
            seconds = interleave(cases, self.args.rounds, rest=1.2)
        for name, values in seconds.items():
            report(name, [amount / value for value in values], "/s")
        report(
            f"{first} / {second}", ratios(seconds[second], seconds[first]), "x", target
        )

    def chat(self) -> None:
        stock = ROOT / ".venv-stock/bin"
        if not (stock / "vllm").exists():
            sys.exit("The chat benchmark needs the stock baseline: run `make stock`.")
        length = self.args.answer_tokens
        print(f"Chat tokens, 8 requests of 16 in and {length} out")
        servers = {
            "PoC idle": self.server("--enable-poc"),
            "stock": self.server(bin_dir=stock),
        }
        self._versus(
            servers,
            lambda server: self.complete(server, 8, 16, length),
            8 * length,
            "0.99",
        )

    def bfloat16(self) -> None:
        count = self.args.tokens // 256
        print(f"{count} nonces of seq_len 256")
        servers = {
            d: self.server("--enable-poc", f"--dtype={d}")
            for d in ("bfloat16", "float32")
        }
        self._versus(
            servers, lambda s: s.generate(range(count), seq_len=256), count, "0.7"
        )

    def launches(self) -> None:
        print("One eager step of 4 requests: GPU runner, interpreted, 4-layer Qwen3")
        with tempfile.TemporaryDirectory() as folder:
            model = tiny_models.save("qwen3", Path(folder, "model"))
            flags = ["--enable-poc", "--no-async-scheduling", PROBE]
            with Server(model, *flags, env=INSPECTED | INTERPRETED) as server:
                for name in ("baseline", "ours", "plain prefill"):
                    server.rpc(
                        "use_worker", "baseline" if name == "baseline" else "ours"
                    )
                    for _ in range(2):  # The first makes the block's vectors.
                        server.rpc("watch_launches")
                        self._one_step(server, chat=name == "plain prefill")
                    print(f"  {name}: {server.rpc('launches')}")

    def _one_step(self, server: Server, chat: bool) -> None:
        # Paused, the engine collects all four requests before it schedules any.
        server.ok("/pause?mode=keep&clear_cache=false")
        with ThreadPoolExecutor(1) as pool:
            work = partial(self.complete, server, 4, 8, 1)
            done = pool.submit(
                work if chat else partial(server.generate, range(4), seq_len=8)
            )
            time.sleep(1)
            server.ok("/resume")
            done.result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to vllm serve."
    )
    parser.add_argument(
        "name", choices=["mining", "plain", "profile", "chat", "bfloat16", "launches"]
    )
    parser.add_argument("--model", default=SMOLLM2["model"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=1024, help="per case and round")
    parser.add_argument("--answer-tokens", type=int, default=32, help="for chat")
    parser.add_argument("--step-tokens", type=int, default=512)
    args, server_args = parser.parse_known_args()
    getattr(Benchmark(args, server_args), args.name)()


if __name__ == "__main__":
    main()
