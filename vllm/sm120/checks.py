"""Checks of the kernels against their twins, on whichever device has the ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from vllm.sm120 import ops, routing, twins
from vllm.sm120.moe import Quantized

Checks = Iterator[tuple[str, bool]]

# Two right answers differ by at most a unit in the last place.
TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10}
# One batch size M for each tile height, and none is a multiple of its tile.
BATCHES = (44, 204, 332)
# K has more blocks than any tile has pipeline stages, so the stages are reused.
DEPTH = 9 * ops.BLOCK


def compare(
    name: str, ours: Tensor, theirs: Tensor, tolerance: float | None = None
) -> tuple[str, bool]:
    """Judge by the worst row's relative error, so that one bad row or NaN fails."""
    difference = (ours.float() - theirs.float()).norm(dim=1)
    error = float((difference / theirs.float().norm(dim=1).clamp(min=1e-30)).max())
    limit = tolerance or TOLERANCE[ours.dtype]
    return f"{name}: error {error:.1e}, limit {limit:.1e}", error <= limit


@dataclass
class Samples:
    """Seeded operands. Their scales vary widely, so that a misplaced one shows."""

    device: torch.device

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def scales(self, *shape: int) -> Tensor:
        return (self.normal(*shape) / 2).exp()

    def activations(self, m: int, k: int) -> Quantized:
        scales = self.scales(k // ops.BLOCK, m).T
        return Quantized(self.normal(m, k).to(ops.FP8), scales)

    def weights(self, *shape: int) -> Quantized:
        *groups, n, k = shape
        scales = self.scales(*groups, -(-n // ops.BLOCK), k // ops.BLOCK) / k**0.5
        return Quantized(self.normal(*shape).to(ops.FP8), scales)

    def choices(self, m: int, num_experts: int, top_k: int) -> tuple[Tensor, Tensor]:
        """Top-k weights and ids."""
        weights, ids = self.normal(m, num_experts).softmax(1).topk(top_k)
        return weights, ids.int()


def dense(samples: Samples, n: int) -> Checks:
    a, b = samples.activations(max(BATCHES), DEPTH), samples.weights(n, DEPTH)
    for dtype in ops.OUT_DTYPES:
        whole = ops.scaled_mm(a.values, b.values, a.scales, b.scales, dtype)
        twin = twins.scaled_mm(a.values, b.values, a.scales, b.scales, dtype)
        yield compare(f"dense, N={n}, {dtype}", whole, twin)
        for m in (1, *BATCHES[:-1]):
            part = ops.scaled_mm(
                a.values[-m:], b.values, a.scales[-m:], b.scales, dtype
            )
            name = f"dense, N={n}, {dtype}: the same bits in a batch of {m}"
            yield name, part.equal(whole[-m:])


def grouped(samples: Samples, n: int) -> Checks:
    sizes = [0, 1, 130, *[0] * 9, 33, 64, 0]
    bounds = [0, *accumulate(sizes)]
    offsets = torch.tensor(bounds, dtype=torch.int32, device=samples.device)
    # Some rows are in no group, and must stay as they are.
    a = samples.activations(bounds[-1] + 5, DEPTH)
    b = samples.weights(len(sizes), n, DEPTH)
    operands = (a.values, b.values, a.scales, b.scales, offsets)
    blank = samples.normal(len(a.values), n).bfloat16()
    twins.grouped_scaled_mm(twin := blank.clone(), *operands)
    rows = slice(bounds[2], bounds[3])
    alone = ops.scaled_mm(
        a.values[rows], b.values[2], a.scales[rows], b.scales[2], blank.dtype
    )
    for guess in BATCHES:
        ops.grouped_scaled_mm(out := blank.clone(), *operands, guess)
        name = f"grouped, N={n}, tiles of {ops.tile_rows_for(guess)}"
        yield compare(name, out, twin)
        yield f"{name}: the same bits as dense", out[rows].equal(alone)


def permutation(samples: Samples, num_tokens: int = 300) -> Checks:
    weights, ids = samples.choices(num_tokens, 8, 4)
    ids[::7, 1] = -1
    x = samples.activations(len(ids), DEPTH)
    rows = samples.normal(ids.numel(), DEPTH).half()
    some = torch.tensor([-1, 2, -1, 0, 1, -1, 3, -1], dtype=torch.int32)
    for expert_map, num_local in ((None, 8), (some.to(samples.device), 4)):
        results = []
        for kernels in (routing, twins):
            positions, offsets = kernels.route(ids, expert_map, num_local)
            values, scales = kernels.permute(*x, positions)
            out = rows.new_empty(len(ids), DEPTH)
            kernels.combine(out, rows, positions, weights)
            live = slice(int(offsets[-1]))
            moved = (values.view(torch.uint8)[live], scales[live])
            results.append((positions, offsets, *moved, out))
        name = f"permutation and sum, {num_local} of 8 experts: bit for bit"
        yield name, all(map(torch.equal, *results))


def against_twins(device: torch.device, wide: int = 8192) -> Checks:
    """At a width of `wide`, each SM gets several tiles."""
    samples = Samples(device)
    for n in (576, wide):
        yield from dense(samples, n)
        yield from grouped(samples, n)
    yield from permutation(samples)


def report(checks: Checks) -> bool:
    passed = True
    for name, ok in checks:
        print("ok  " if ok else "FAIL", name, flush=True)
        passed &= ok
    return passed
