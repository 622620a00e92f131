"""A worker extension for `benchmarks.population precision`."""

from typing import Any

import torch

from vllm.perturb.kernels.signs import SignKernels


class MemberRounding:
    def round_members_alone(self) -> None:
        """In a float32 model, add the noise as it lands on a bfloat16 output."""
        add = SignKernels.add_members

        def rounded(kernels: SignKernels, y: torch.Tensor, *rest: Any) -> None:
            narrow = y.bfloat16().float()
            moved = narrow.clone()
            add(kernels, moved, *rest)
            y += moved.bfloat16().float() - narrow

        SignKernels.add_members = rounded  # type: ignore[assignment]
