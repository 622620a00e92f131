"""Low-rank noise in plain torch, which defines the results of its kernels.

Its factors are vectors of +1 and -1. One Philox call gives 128 of them, so a kernel can
make them as it goes, and a member takes no memory. Users hold seeds for this noise, so
`signs` may never change.
"""

import torch

from vllm.fork.philox import philox

GROUP = 128  # Signs per Philox counter.
ROWS, COLUMNS = 0, 1
"""The sides of a checkpoint's matrix. Each has signs of its own."""
FIRST_STREAM = 1 << 30
"""Keeps these counters apart from those of full-rank noise."""
DROPPED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}
"""Those of a float32 that each dtype lacks."""
GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly.


def signs(
    keys: torch.Tensor, name: int, side: int, index: int, count: int
) -> torch.Tensor:
    """For each (seed, component) in `keys`, a row of `count` signs from `index` on."""
    seeds, components = keys[:, :1], keys[:, 1:]
    first, skipped = divmod(index, GROUP)
    groups = torch.arange(first, (index + count - 1) // GROUP + 1, device=keys.device)
    streams = FIRST_STREAM + 2 * components + side
    words = torch.stack(philox(seeds, streams << 32 | groups, name), -1)
    bits = words.unsqueeze(-1) >> torch.arange(32, device=keys.device) & 1
    return 1 - 2 * bits.flatten(1)[:, skipped : skipped + count].float()


def _add_dithered(out: torch.Tensor, noise: torch.Tensor, salt: int) -> None:
    """Round each sum up with a chance equal to its share of the way to the next step.

    The layer has rounded `out` already, so rounding to nearest would drop all noise
    below half a step. The chance is a hash, in which the row's place has no part.
    """
    before, dropped = out.float(), DROPPED_BITS[out.dtype]
    total = before + noise
    places = salt % 2**32 + torch.arange(len(out), device=out.device)
    words = (before.view(torch.int32) + places) * GOLDEN & 0xFFFFFFFF
    bits = total.view(torch.int32) + (words >> 32 - dropped).int() & -(1 << dropped)
    out.copy_(torch.where(total.isnan(), total, bits.view(torch.float32)))


def add_members(
    y: torch.Tensor,
    x: torch.Tensor,
    segments: torch.Tensor,
    tokens: torch.Tensor,
    rank: int,
    experts: torch.Tensor | None = None,
    gates: torch.Tensor | None = None,
) -> None:
    """See `SignKernels.add_members`. The kernels may sum in another order."""
    scales = tokens[:, 1].int().view(torch.float32)
    for row, out in enumerate(y):
        token = row * len(tokens) // len(y)
        expert = 0 if experts is None else int(experts.flatten()[row])
        if not scales[token] or not 0 <= expert < len(segments):
            continue
        scale = scales[token] * (1 if gates is None else gates.flatten()[row])
        seed = int(tokens[token, 0])
        keys = torch.tensor([(seed, j) for j in range(rank)], device=y.device)
        for name, side, *spans in segments[expert].tolist():
            in_at, in_count, in_index, out_at, out_count, out_index = spans
            if out_count:
                across = signs(keys, name, 1 - side, in_index, in_count)
                down = signs(keys, name, side, out_index, out_count)
                inputs = x[row * len(x) // len(y), in_at : in_at + in_count].float()
                part = out[out_at : out_at + out_count]
                noise = scale * (across @ inputs) @ down
                _add_dithered(part, noise, seed + name + out_index)
