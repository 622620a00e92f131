"""Blocks whose rows are rows of a checkpoint's matrix, as low-rank noise needs them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from vllm.perturb.errors import Refusal
from vllm.perturb.kernels.blocks import Block, Layout, name_key
from vllm.perturb.weights.pieces import Piece, unjoined_blocks


class RowBlock(NamedTuple):
    block: Block
    piece: Piece
    takes_low_rank: bool

    def sign_indices(self) -> tuple[int, int]:
        """Where the signs of its rows begin, and those of its columns."""
        block, (height, width) = self.block, self.piece.shape[-2:]
        row, col = divmod(block.index, width)
        matrix, first_row = divmod(row, height)
        if (
            (block.rows > 1 and block.index_stride != width)
            or first_row + block.rows > height
            or col + block.cols > width
        ):
            raise Refusal(
                f"{self.piece.name} is reshaped as it loads, so it cannot take "
                "low-rank noise; leave it out with --perturb-exclude"
            )
        return row, matrix * width + col

    def cut(self, max_elements: int) -> Iterator["RowBlock"]:
        """Into runs of whole rows."""
        block = self.block
        step = max(1, max_elements // block.cols)
        for row in range(0, block.rows, step):
            rows = block._replace(
                rows=min(step, block.rows - row),
                offset=block.offset + row * block.row_stride,
                index=block.index + row * block.index_stride,
                first_row=block.first_row + row * block.row_step,
            )
            yield self._replace(block=rows)


def row_blocks_of(
    layout: Layout, pieces: Sequence[Piece], low_rank: frozenset[str]
) -> Iterator[RowBlock]:
    """One for each matrix of `pieces`. `low_rank` names those that take such noise."""
    by_key = {name_key(piece.name): piece for piece in pieces}
    # An FP8 layout's blocks carry their scales. In other layouts rows may be joined.
    is_fp8 = layout.spec[1] == torch.float8_e4m3fn
    blocks = (
        layout.blocks if is_fp8 else (b for p in pieces for b in unjoined_blocks(p))
    )
    for block in blocks:
        piece = by_key[block.name]
        yield RowBlock(block, piece, piece.name in low_rank)
