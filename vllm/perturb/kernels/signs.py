"""The kernels of low-rank noise: Triton on GPUs, C++ on CPUs. See `sign_twins`."""

from math import sqrt
from types import ModuleType

import numpy as np
import torch

from vllm.fork.kernels import choose
from vllm.perturb.kernels.blocks import signed

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def token_row(seed: int, sigma: float, rank: int) -> tuple[int, int]:
    """What the kernels know of a token's member: its seed, and its scale's bits."""
    return signed(seed), int(np.float32(sigma / sqrt(rank)).view(np.int32))


class SignKernels:
    """A back end, behind checks that keep it inside its tensors."""

    def __init__(self, backend: ModuleType, name: str) -> None:
        self._backend = backend
        self.name = name

    @classmethod
    def for_device(cls, device: torch.device) -> "SignKernels":
        return cls(*choose(device, "vllm.perturb.kernels", triton="sign_triton"))

    def signs(
        self, keys: torch.Tensor, name: int, side: int, index: int, count: int
    ) -> torch.Tensor:
        """A float32 row of signs for each (seed, component) in `keys`."""
        if keys.dtype != torch.int64 or keys.shape[1:] != (2,) or index < 0:
            raise ValueError("keys are pairs of int64, and an index is not negative")
        return self._backend.signs(keys.contiguous(), name, side, index, count)

    def add_members(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        segments: torch.Tensor,
        tokens: torch.Tensor,
        rank: int,
        experts: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        """Add to each row of a layer's output `y` its member's noise times its input.

        `segments` is a `segment_table` for the widths of `y` and `x`, and `tokens` has
        a `token_row` for each token. The base has zeros there, and its rows stay.

        In a mixture of experts `y` has a row for each of `experts`, the local ones that
        the tokens chose (-1 for another rank's), and `gates` may weight those rows.
        `x` then has a row either for each of them or for each token.
        """
        num_rows = len(tokens) if experts is None else experts.numel()
        if not num_rows:
            return
        if y.dtype not in _DTYPES or x.dtype not in _DTYPES:
            raise ValueError(f"members cannot run from {x.dtype} to {y.dtype}")
        if (
            (y.dim(), x.dim(), y.stride(-1), len(y)) != (2, 2, 1, num_rows)
            or len(x) not in (len(tokens), num_rows)
            or (experts is not None and len(experts) != len(tokens))
            or (gates is not None and gates.numel() != num_rows)
        ):
            raise ValueError(
                f"a layer from {tuple(x.shape)} to {tuple(y.shape)} does not have the "
                f"rows of {len(tokens)} tokens"
            )
        x = x.to(y.dtype)
        self._backend.add_members(
            y,
            x if x.stride(1) == 1 else x.contiguous(),
            segments,
            tokens.contiguous(),
            rank,
            None if experts is None else experts.int().contiguous(),
            None if gates is None else gates.float().contiguous(),
        )
