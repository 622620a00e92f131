"""How far each claimed token was from being the one that its seed samples."""

from types import ModuleType

import torch

from vllm.replay.kernels.twins import Requests


def gaps(
    backend: ModuleType,
    processed: torch.Tensor,
    claimed: torch.Tensor,
    claimed_logits: torch.Tensor,
    seed: int,
    temperature: torch.Tensor,
    first_index: int,
) -> torch.Tensor:
    """By how much each claimed token's processed logit must rise for it to be sampled.

    `claimed_logits` are those before top-k, top-p and min-p. Rounding moves the edge of
    these, so an honest token is now and then just outside it. Such a token must rise to
    the least logit that was kept, which is a miss but not an endless gap.
    """
    device = processed.device
    seeds = torch.full((1,), seed, device=device)
    steps = torch.arange(first_index, first_index + len(claimed), device=device)
    # With a prompt of one token, a row's position is its step.
    request = Requests(seeds, temperature, torch.ones_like(seeds, dtype=torch.int32))
    best = backend.draw(processed, torch.zeros_like(steps), steps, request)

    pairs = torch.stack([best, claimed], 1)
    noise = -backend.exponentials(seeds, steps[:, None], pairs).log() * (
        temperature != 0
    )
    best_logits, kept_logits = processed.gather(1, pairs).float().unbind(1)
    behind = (best_logits - claimed_logits) + (noise[:, 0] - noise[:, 1])

    least_kept = processed.nan_to_num(neginf=torch.inf).amin(1)
    outside = torch.where(kept_logits.isneginf(), least_kept - claimed_logits, 0)
    # NaN comes from a row that allows no token at all.
    return behind.maximum(outside).nan_to_num(torch.inf, torch.inf).clamp(min=0)
