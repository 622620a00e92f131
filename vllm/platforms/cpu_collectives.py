"""Collectives over unequal sizes, which MoE layers need under data parallelism."""

from typing import Any

import torch
import torch.distributed as dist


class UnevenCollectives:
    """Mixed into upstream's CPU communicator. Gloo has neither operation."""

    world_size: int
    rank_in_group: int
    device_group: Any

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> Any:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        sizes = sizes or [input_.shape[dim]] * self.world_size
        shape = list(input_.shape)
        shape[dim] = max(sizes)
        padded = input_.new_zeros(shape)
        padded.narrow(dim, 0, input_.shape[dim]).copy_(input_)
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.device_group)
        shares = zip(parts, sizes, strict=True)
        return torch.cat([part.narrow(dim, 0, size) for part, size in shares], dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = input_.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.device_group)
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
