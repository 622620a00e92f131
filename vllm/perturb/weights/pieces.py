"""Where a checkpoint tensor's elements lie in a parameter, and the kernels' blocks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

import torch

from vllm.perturb.errors import Refusal
from vllm.perturb.kernels.blocks import Block, Layout, name_key


class Dim(NamedTuple):
    size: int
    index_stride: int
    stride: int


@dataclass(frozen=True)
class Piece:
    """One strided copy: from `index` in a checkpoint tensor to `offset` in a weight."""

    name: str
    shape: tuple[int, ...]
    """That of the whole checkpoint tensor."""
    index: int
    offset: int
    dims: tuple[Dim, ...]

    @property
    def end(self) -> int:
        return self.offset + sum((d.size - 1) * d.stride for d in self.dims) + 1

    def in_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return self._view(weight, [d.stride for d in self.dims], self.offset)

    def in_checkpoint(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._view(tensor, [d.index_stride for d in self.dims], self.index)

    def _view(self, of: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
        sizes = [d.size for d in self.dims]
        return of.as_strided(sizes, strides, of.storage_offset() + offset)


def _blocks(piece: Piece, join_rows: bool) -> Iterator[Block]:
    dims: list[Dim] = []
    for dim in sorted(piece.dims, key=lambda d: -d.index_stride):
        if dim.size == 1:
            continue
        steps = dim.size * dim.index_stride, dim.size * dim.stride
        if join_rows and dims and dims[-1][1:] == steps:
            dim = dim._replace(size=dims.pop().size * dim.size)
        dims.append(dim)
    cols = dims.pop() if dims and dims[-1].index_stride == 1 else Dim(1, 1, 1)
    rows = dims.pop() if dims else Dim(1, 0, 0)
    for place in product(*(range(dim.size) for dim in dims)):
        outer = list(zip(place, dims, strict=True))
        yield Block(
            rows=rows.size,
            cols=cols.size,
            offset=piece.offset + sum(i * dim.stride for i, dim in outer),
            row_stride=rows.stride,
            col_stride=cols.stride,
            name=name_key(piece.name),
            index=piece.index + sum(i * dim.index_stride for i, dim in outer),
            index_stride=rows.index_stride,
        )


def unjoined_blocks(piece: Piece) -> Iterator[Block]:
    """Blocks whose rows are rows of the checkpoint's tensor, and are never joined."""
    return _blocks(piece, False)


def _scale_of(piece: Piece, scales: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The checkpoint's scales for an FP8 tensor, as a matrix for each of its own."""
    stem = piece.name.removesuffix("weight")
    names = f"{piece.name}_scale_inv", f"{piece.name}_scale", f"{stem}scale"
    scale = next((scales[name] for name in names if name in scales), None)
    if scale is None or len(piece.shape) < 2:
        raise Refusal(f"{piece.name} is FP8, and the checkpoint has no scale for it")
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    count, height = prod(piece.shape[:-2]), piece.shape[-2]
    if scale.numel() in (1, count):
        return scale.float().reshape(-1, 1, 1).expand(count, 1, 1)
    if scale.dim() == len(piece.shape) and scale.shape[:-2] == piece.shape[:-2]:
        return scale.float().reshape(count, *scale.shape[-2:])
    if scale.shape == piece.shape[:-1]:
        return scale.float().reshape(count, height, 1)
    raise Refusal(f"{piece.name} has scales of an unknown shape, {tuple(scale.shape)}")


def _shift(piece: Piece, length: int, num_scales: int) -> int:
    """The log of the length of a scale's block, which is a power of two."""
    shift = (-(-length // num_scales) - 1).bit_length()
    if (length - 1 >> shift) + 1 != num_scales:
        raise Refusal(f"{piece.name} has scale blocks that are no power of two")
    return shift


def _scaled(block: Block, piece: Piece, scale: torch.Tensor, offset: int) -> Block:
    height, width = piece.shape[-2:]
    matrix, within = divmod(block.index, height * width)
    first_row, first_col = divmod(within, width)
    row_step, drift = divmod(block.index_stride, width)
    last_row = first_row + (block.rows - 1) * row_step
    if drift or last_row >= height or first_col + block.cols > width:
        raise Refusal(f"{piece.name} is FP8, and is reshaped as it loads")
    _, down, across = scale.shape
    return block._replace(
        scale_offset=offset + matrix * down * across,
        scale_stride=across,
        first_row=first_row,
        row_step=row_step,
        first_col=first_col,
        row_shift=_shift(piece, height, down),
        col_shift=_shift(piece, width, across),
    )


def make_layout(
    weight: torch.Tensor,
    pieces: Sequence[Piece],
    scales: Mapping[str, torch.Tensor],
    is_transposed: bool = False,
) -> Layout:
    if weight.dtype != torch.float8_e4m3fn:
        blocks = [block for piece in pieces for block in _blocks(piece, True)]
        return Layout(weight, blocks, None, is_transposed)
    blocks, flat, size = [], [], 0
    places: dict[str, tuple[torch.Tensor, int]] = {}
    for piece in pieces:
        if piece.name not in places:
            scale = _scale_of(piece, scales)
            places[piece.name] = scale, size
            flat.append(scale.flatten())
            size += scale.numel()
        blocks += [
            _scaled(b, piece, *places[piece.name]) for b in unjoined_blocks(piece)
        ]
    return Layout(weight, blocks, torch.cat(flat), is_transposed)
