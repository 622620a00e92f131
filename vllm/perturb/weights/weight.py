"""One parameter's base: adding noise to it, and moving it for good."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from vllm.perturb.kernels import Kernel, twins
from vllm.perturb.kernels.blocks import Layout, Noise
from vllm.perturb.weights import rounding
from vllm.perturb.weights.pieces import Piece
from vllm.perturb.weights.row_blocks import RowBlock, row_blocks_of
from vllm.perturb.weights.update import Update, block_elements


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(kinds[tensor.itemsize])


def checksums(tensors: Iterable[torch.Tensor], device: torch.device) -> list[int]:
    """The sum of each tensor's 64-bit words, at the speed of its memory."""
    sums = []
    for tensor in tensors:
        in_order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        raw = tensor.permute(in_order).reshape(-1).view(torch.uint8)
        if len(raw) % 8 or raw.storage_offset() % 8:
            raw = torch.cat([raw, raw.new_zeros(-len(raw) % 8)])
        sums.append(raw.view(torch.int64).sum().to(device))
    return torch.stack(sums).tolist() if sums else []


@dataclass
class Weight:
    """A parameter as it was loaded."""

    base: torch.Tensor
    pieces: list[Piece]
    """Those that get noise."""
    layout: Layout | None = None
    low_rank: frozenset[str] = frozenset()
    """The names of those that get low-rank noise too."""
    exact: torch.Tensor | None = None
    """The float32 values that `base` was rounded from, once commits keep them."""

    def row_blocks(self) -> Iterator[RowBlock]:
        if self.layout is not None:
            yield from row_blocks_of(self.layout, self.pieces, self.low_rank)

    def _small_blocks(self, updates: Sequence[Update]) -> Iterator[RowBlock]:
        assert self.layout is not None
        num_components = max(update.num_components for update in updates)
        size = block_elements(self.layout.spec[2], num_components)
        for row_block in self.row_blocks():
            if any(update.moves(row_block) for update in updates):
                yield from row_block.cut(size)

    def write(self, out: torch.Tensor, kernel: Kernel, noise: Noise) -> torch.Tensor:
        if self.low_rank and isinstance(noise, Update) and noise.has_low_rank:
            assert self.layout is not None
            out.copy_(self.base, non_blocking=True)
            for row_block in self._small_blocks([noise]):
                delta = noise.of(row_block, kernel)
                noise.num_changed += twins.add(
                    out, out, self.layout, row_block.block, delta
                )
            return out
        if self.layout is None or not noise.steps:
            return out.copy_(self.base, non_blocking=True)
        source = self.base
        if source.device != out.device or self.layout.num_elements < out.numel():
            source = out.copy_(source, non_blocking=True)
        kernel(out, source, self.layout, noise)
        return out

    def store(self, values: torch.Tensor) -> None:
        """Make `values` the base. An element that stays keeps its float32 value."""
        if self.exact is not None:
            size = block_elements(values.device)
            parts = (t.view(-1).split(size) for t in (values, self.base, self.exact))
            for new, old, exact in zip(*parts, strict=True):
                new = new.to(exact.device)
                stays = as_bits(new) == as_bits(old.to(exact.device))
                exact.copy_(torch.where(stays, exact, new.float()))
        self.base.copy_(values)

    def commit(
        self, updates: Sequence[Update], kernel: Kernel, first_draw: int
    ) -> torch.Tensor | int:
        """Add each update to the base. Returns how many elements changed.

        With `exact`, the sum is rounded once, by thresholds that never change, so the
        error stays below one step of the dtype. Without it, each update is rounded by
        thresholds of its own, which `first_draw` and the numbers after it choose.
        """
        if self.layout is None:
            return 0
        _, dtype, device = self.layout.spec
        largest = torch.finfo(dtype).max
        num_changed: torch.Tensor | int = 0

        def rounded(
            total: torch.Tensor, row_block: RowBlock, draw: int
        ) -> torch.Tensor:
            if dtype == torch.float32:
                return total
            thresholds = rounding.thresholds(
                row_block.block, row_block.piece.name, draw, device
            )
            return rounding.round_by(total, dtype, thresholds)

        whole = None
        if kernel.draws_parameters:
            [update] = updates
            whole = update.of_parameter(self.layout, kernel)
        for row_block in self._small_blocks(updates):
            base = row_block.block.view(self.base)
            exact = None if self.exact is None else row_block.block.view(self.exact)
            source = base if exact is None else exact
            total = source.to(device, copy=True).float()
            for draw, update in enumerate(updates, first_draw):
                if update.moves(row_block):
                    if whole is None:
                        delta = update.of(row_block, kernel)
                    else:
                        delta = row_block.block.view(whole)
                    total += twins.in_stored_units(self.layout, row_block.block, delta)
                    total.clamp_(-largest, largest)
                    if exact is None:
                        total = rounded(total, row_block, draw).float()
            if exact is None:
                after = total.to(dtype)
            else:
                exact.copy_(total)
                after = rounded(total, row_block, 0)
            num_changed += (as_bits(after) != as_bits(base.to(device))).sum()
            base.copy_(after)
        return num_changed
