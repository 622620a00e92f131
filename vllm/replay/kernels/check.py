"""Hold the noise's kernels against their twins, on this device, at the real sizes."""

from types import ModuleType
from typing import TYPE_CHECKING

import torch

from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.replay.kernels import for_device, twins

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

# A logarithm's last bit can turn a near tie, so the twin scores the kernel's token.
_ROUNDING = 1e-4
_TWIN_ROWS = 8
_MOST_LOGITS = 1 << 27


def is_wrong(
    kernels: ModuleType, shape: tuple[int, int], dtype: torch.dtype, on: torch.device
) -> bool:
    """The kernels draw for logits of that shape, and the twins repeat some rows."""
    (num_rows, vocab_size), rng = shape, torch.Generator("cpu").manual_seed(0)

    def integers(low: int, high: int, count: int = num_rows) -> torch.Tensor:
        return torch.randint(low, high, (count,), generator=rng, device="cpu").to(on)

    slots, positions = integers(0, num_rows), integers(2**10, 2**20)
    temperatures = (torch.arange(num_rows, device=on) % 4 != 1).float()
    seeds = integers(-(2**63), 2**63 - 1)
    requests = twins.Requests(seeds, temperatures, integers(1, 2**10).int())
    # Nearly flat, so that the noise decides.
    logits = (integers(0, 256, vocab_size) / 256).to(dtype).repeat(num_rows, 1)
    logits[::2, : vocab_size // 2] = -torch.inf
    drawn = kernels.draw(logits, slots, positions, requests)

    tokens, flags = torch.arange(vocab_size, device=on), []
    for row in range(num_rows - 1, -1, -max(1, num_rows // _TWIN_ROWS)):
        one = slice(row, row + 1)
        [scores] = logits[one] + twins.noise(
            tokens, slots[one], positions[one], requests
        )
        is_best = (tokens == drawn[one]) & (scores >= scores.max() - _ROUNDING)
        flags.append(~is_best.any())

    given = seeds, positions, integers(0, vocab_size)
    expected = twins.exponentials(*given)
    flags.append(~kernels.exponentials(*given).isclose(expected, 1e-5, 1e-6).all())

    first_rows = torch.arange(0, num_rows + 1, 2, dtype=torch.int32, device=on)
    drafts = integers(0, 2), integers(0, 2).int(), first_rows, 2
    pairs = zip(kernels.accept(*drafts), twins.accept(*drafts), strict=True)
    return any(map(bool, flags + [(ours != twin).any() for ours, twin in pairs]))


def right_kernels(config: "VllmConfig", device: torch.device) -> ModuleType:
    """This device's kernels, or the twins if those are wrong on any rank.

    Each tensor-parallel rank draws for itself, and all must draw the same tokens.
    """
    kernels, model = for_device(device), config.model_config
    if config.features.self_check == "off":
        return kernels
    num_rows = config.scheduler_config.max_num_seqs
    num_rows *= config.num_speculative_tokens + 1
    vocab_size = model.get_vocab_size()
    most = 4 if device.type == "cpu" else _MOST_LOGITS // vocab_size
    shape = max(2, min(num_rows, most)), vocab_size
    dtypes = {torch.float32, model.head_dtype}
    found = any(is_wrong(kernels, shape, dtype, device) for dtype in dtypes)
    num_wrong, group = torch.tensor([int(found)], device="cpu"), get_tp_group()
    if group.world_size > 1:
        torch.distributed.all_reduce(num_wrong, group=group.cpu_group)
    if not num_wrong:
        logger.info("Self-check: the sampler's noise kernels agree with their twins")
        return kernels
    logger.warning(
        "Self-check: the sampler's noise comes from plain torch, as its kernels differ "
        "from their twins on %s",
        "this rank" if found else "another rank",
    )
    return twins
