"""The decode scheme through HTTP: `python -m benchmarks.decode`."""

import argparse
from functools import partial
from typing import Any

from benchmarks.engine import Benchmark
from benchmarks.timing import interleave, ratios, report
from tests.support.checks import forged
from tests.support.data import SMOLLM2
from tests.support.server import Server

STEPWISE = "--poc-decode-validation=stepwise"


class DecodeBenchmark(Benchmark):
    @property
    def shape(self) -> dict[str, Any]:
        lengths = {"seq_len": self.args.seq_len, "max_tokens": self.args.max_tokens}
        return lengths | {"decode": True, "batch_size": self.args.batch_size}

    def mine(self, server: Server) -> list[dict[str, Any]]:
        return server.generate(range(self.args.nonces), **self.shape)

    def margins(self, server: Server, artifacts: list[dict[str, Any]]) -> list[float]:
        verdict = server.validate(artifacts, **self.shape)
        return [each["mismatch_margin_max"] for each in verdict["per_nonce"]]

    def speed(self) -> None:
        count, args = self.args.nonces, self.args
        with (
            self.server("--enable-poc") as server,
            self.server("--enable-poc", STEPWISE) as stepwise,
        ):
            mined = self.mine(server)
            seconds = interleave(
                {
                    "mining": partial(self.mine, server),
                    "plain decoding": partial(
                        self.complete, server, count, args.seq_len, args.max_tokens + 1
                    ),
                    "one pass": partial(self.margins, server, mined),
                    "stepwise": partial(self.margins, stepwise, mined),
                },
                args.rounds,
            )
        for name, values in seconds.items():
            report(name, [60 * count / value for value in values], "/min")
        mining = ratios(seconds["plain decoding"], seconds["mining"])
        report("mining / plain decoding", mining, "x", "0.95")
        validating = ratios(seconds["stepwise"], seconds["one pass"])
        report("one pass / stepwise", validating, "x", "3")

    def rounding(self) -> None:
        """How far a nonce's largest margin moves between the two ways of validating."""
        with (
            self.server("--enable-poc", "--poc-decode-recheck=0") as one_pass,
            self.server("--enable-poc", STEPWISE) as stepwise,
        ):
            mined = self.mine(one_pass)
            for name, artifacts in [("honest", mined), ("forged", forged(mined))]:
                ours, theirs = (
                    self.margins(s, artifacts) for s in (one_pass, stepwise)
                )
                report(f"{name}: one pass", ours, "")
                report(f"{name}: stepwise", theirs, "")
                gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
                report(f"{name}: difference", gaps, "")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to vllm serve."
    )
    parser.add_argument("name", choices=["speed", "rounding"])
    parser.add_argument("--model", default=SMOLLM2["model"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nonces", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=0, help="nonces in flight")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--step-tokens", type=int, default=512)
    args, server_args = parser.parse_known_args()
    print(f"{args.nonces} nonces, seq_len {args.seq_len}, max_tokens {args.max_tokens}")
    getattr(DecodeBenchmark(args, server_args), args.name)()


if __name__ == "__main__":
    main()
