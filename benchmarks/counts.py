"""A prefill step's arithmetic and bytes on one card: `python -m benchmarks.counts`.

These are counts from the models' shapes, with and without the work that PoC saves. Each
kernel reads its inputs and writes its outputs once. Traffic between cards is left out.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

SEQ_LEN = 1024
# An H100's nominal limits. It has no FP4, and widens such weights to 16 bits.
FP8_RATE, BF16_RATE, BYTE_RATE = 1979e12, 989e12, 3.35e12
STREAMS = 4


class Kernel(NamedTuple):
    flops: float
    num_bytes: float
    rate: float = BF16_RATE

    @property
    def seconds(self) -> float:
        return max(self.flops / self.rate, self.num_bytes / BYTE_RATE)


Kernels = Iterator[Kernel]


@dataclass(frozen=True)
class Step:
    num_tokens: int
    num_cards: int
    saves: bool

    def moves(self, num_values: float, rows: float | None = None) -> Kernel:
        """A kernel that reads and writes so many 16-bit values in all, for each row."""
        return Kernel(0, 2 * num_values * (rows or self.num_tokens))

    def product(
        self, k: float, n: float, bits: int = 8, rows: int | None = None, sets: int = 1
    ) -> Kernels:
        """Rows times a `k` by `n` weight, which is one of `sets`."""
        rows = rows or self.num_tokens
        weights = min(sets, rows) * k * n * bits / 8
        if bits == 8:
            yield self.moves(1.5 * k, rows)  # The cast of the input.
            yield Kernel(2 * rows * k * n, rows * (k + 2 * n) + weights, FP8_RATE)
        else:
            yield Kernel(2 * rows * k * n, rows * 2 * (k + n) + weights)

    def attention(self, width: float, kv_width: float, num_keys: float) -> Kernels:
        yield self.moves(2 * (width + kv_width))  # Norms, rotation and the cache.
        moved = self.moves(2 * width + kv_width).num_bytes
        yield Kernel(4 * self.num_tokens * width * num_keys, moved)

    def mlp(
        self, hidden: int, width: int, rows: int, bits: int = 8, sets: int = 1
    ) -> Kernels:
        share = width / self.num_cards
        yield from self.product(hidden, 2 * share, bits, rows, sets)
        yield self.moves(3 * share, rows)
        yield from self.product(share, hidden, bits, rows, sets)

    def experts(
        self, hidden: int, shape: tuple[int, int, int, int], bits: int, is_last: bool
    ) -> Kernels:
        count, top_k, num_shared, width = shape
        rows = self.num_tokens
        if is_last and self.saves:
            rows //= SEQ_LEN
            yield self.moves(hidden)  # The zeros around the rows.
        yield from self.product(hidden, count, 16, rows)
        yield from self.mlp(hidden, width, top_k * rows, bits, count)
        if num_shared:
            yield from self.mlp(hidden, width, rows)
        yield self.moves((top_k + num_shared + 1) * hidden, rows)

    def reflection(self, num_values: int, is_last: bool) -> Kernels:
        if not self.saves:
            yield self.moves(2 * num_values)
        elif is_last:
            yield self.moves(num_values)  # Zeros again. The others are fused.

    def mixes(self, hidden: int) -> Kernels:
        """Around the attention and the MLP: mix the streams, weigh them, join them."""
        for _ in range(2):
            yield self.moves((1 + 2 * STREAMS) * hidden)
            yield from self.product(STREAMS * hidden, STREAMS * (2 + STREAMS), 32)
            yield self.moves((STREAMS + 1) * hidden)


def minimax(step: Step) -> Kernels:
    hidden, queries, keys = 3072, 6144 / step.num_cards, 2048 / step.num_cards
    for index in range(62):
        yield from [step.moves(4 * hidden)] * 2  # Two adds, each with its norm.
        yield from step.product(hidden, queries + keys)
        yield from step.attention(queries, keys, SEQ_LEN / 2)
        yield from step.product(queries, hidden)
        yield from step.experts(hidden, (256, 8, 0, 1536), 8, index == 61)
        yield from step.reflection(2 * hidden, index == 61)


def deepseek(step: Step) -> Kernels:
    hidden, heads, joined = 4096, 64 * 512 / step.num_cards, 8192 / step.num_cards
    for index, ratio in enumerate([0, 0, *[4, 128] * 20, 4]):
        yield from step.mixes(hidden)
        yield from step.product(hidden, 1024 + 512)
        yield from step.product(1024, heads)
        if ratio:  # The compressors, with the indexer's where the ratio is 4.
            yield from step.product(hidden, 2560 if ratio == 4 else 1024, 16)
        yield from step.attention(heads, 512, 128 + (ratio and SEQ_LEN / 2 / ratio))
        yield from step.product(heads, 1024)
        yield from step.product(joined, hidden)
        yield from step.experts(hidden, (256, 6, 1, 2048), 4, index == 42)
        yield from step.reflection((1 + STREAMS) * hidden, index == 42)


def glm(step: Step) -> Kernels:
    """The prefill scheme does not reflect its layers."""
    hidden, linear, heads = 4096, 8192 / step.num_cards, 64 * 256 / step.num_cards
    for index in range(45):
        yield from step.mixes(hidden)
        if index % 4 == 3:
            yield from step.product(hidden, 1536 + 512, 16)
            yield from step.product(1536 + 2 * 512, heads, 16)
            yield from step.attention(2 * heads, 512, SEQ_LEN / 2)
            yield from step.product(heads, hidden, 16)
        else:  # Linear attention's state costs about as much as 192 keys.
            yield from step.product(hidden, 3 * linear, 16)
            yield from step.attention(linear, 4 * linear, 192)
            yield from step.product(linear, hidden, 16)
        if index < 3:
            yield from step.mlp(hidden, 12288, step.num_tokens)
        else:
            yield from step.experts(hidden, (288, 8, 1, 2048), 8, index == 44)


MODELS: dict[str, Callable[[Step], Kernels]] = {
    "MiniMax": minimax,
    "DeepSeek": deepseek,
    "GLM": glm,
}


def _totals(kernels: Kernels) -> list[float]:
    each = ((k.flops / 1e12, k.num_bytes / 1e9, k.seconds * 1e3) for k in kernels)
    return [sum(column) for column in zip(*each, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nonces", type=int, default=32, help="in the step")
    parser.add_argument("--cards", type=int, default=4, help="tensor-parallel")
    args = parser.parse_args()
    for name, model in MODELS.items():
        steps = (Step(args.nonces * SEQ_LEN, args.cards, s) for s in (False, True))
        before, after = (_totals(model(step)) for step in steps)
        print(name)
        units = "TFLOP", "GB", "ms at an H100's limits"
        for unit, old, new in zip(units, before, after, strict=True):
            print(f"  {old:7.1f} to {new:7.1f} {unit}: {1 - new / old:.1%} less")


if __name__ == "__main__":
    main()
