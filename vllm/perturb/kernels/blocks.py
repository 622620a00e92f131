"""What the kernels are told about a weight and its noise."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

GROUP = 8  # Elements per Philox counter.
FP8_MAX = 448.0
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)


class Block(NamedTuple):
    """A matrix of elements from one checkpoint tensor.

    Element (r, c) lies at `offset + r * row_stride + c * col_stride` in the weight, and
    at `index + r * index_stride + c` in the flattened checkpoint tensor.
    """

    rows: int
    cols: int
    offset: int
    row_stride: int
    col_stride: int
    name: int
    index: int  # type: ignore[assignment]
    index_stride: int
    # In FP8, it is in row `first_row + r * row_step` and column `first_col + c` of the
    # checkpoint's matrix. Shifted right, those are its place in a matrix of scales.
    scale_offset: int = 0
    scale_stride: int = 0
    first_row: int = 0
    row_step: int = 0
    first_col: int = 0
    row_shift: int = 0
    col_shift: int = 0

    @property
    def num_groups(self) -> int:
        """Enough for each row to begin anywhere in a group."""
        return self.rows * ((self.cols + 2 * (GROUP - 1)) // GROUP)

    def view(self, weight: torch.Tensor) -> torch.Tensor:
        strides = self.row_stride, self.col_stride
        offset = weight.storage_offset() + self.offset
        return weight.as_strided((self.rows, self.cols), strides, offset)

    def scale_index(
        self, row: int | torch.Tensor, col: int | torch.Tensor
    ) -> "int | torch.Tensor":
        down = (self.first_row + row * self.row_step) >> self.row_shift
        across = (self.first_col + col) >> self.col_shift
        return self.scale_offset + down * self.scale_stride + across


def signed(word: int) -> int:
    return word - (word >> 63 << 64)


def name_key(name: str) -> int:
    return signed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))


class Layout:
    """The blocks of one contiguous weight, checked to lie inside it."""

    def __init__(
        self,
        weight: torch.Tensor,
        blocks: Sequence[Block],
        scales: torch.Tensor | None = None,
        is_transposed: bool = False,
    ) -> None:
        if weight.dtype not in DTYPES:
            raise ValueError(f"cannot perturb {weight.dtype}")
        is_fp8 = weight.dtype == torch.float8_e4m3fn
        scales = torch.ones(1) if scales is None else scales
        for block in blocks:
            row, col = block.rows - 1, block.cols - 1
            last = block.offset + row * block.row_stride + col * block.col_stride
            if min(row, col, *block._replace(name=0)) < 0 or last >= weight.numel():
                raise ValueError(f"{block} does not fit {weight.numel()} elements")
            if is_fp8 and block.scale_index(row, col) >= len(scales):
                raise ValueError(f"{block} does not fit {len(scales)} scales")
            if block.num_groups >= 2**30:
                raise ValueError(f"{block} is too large")
        self.blocks = blocks
        # Whether the model holds the weight's transpose, which RandOpt would draw for.
        self.is_transposed = is_transposed
        self.spec = weight.shape, weight.dtype, weight.device
        self.table = torch.tensor(blocks, dtype=torch.int64, device=weight.device)
        self.scales = scales.to(weight.device, torch.float32).contiguous()
        self.num_elements = sum(block.rows * block.cols for block in blocks)
        self.most_groups = max(block.num_groups for block in blocks)


class Noise:
    """One switch's seeds and signed sigmas, and its count of changed elements."""

    def __init__(
        self, steps: Sequence[tuple[int, float]], device: torch.device
    ) -> None:
        self.steps = steps
        seeds = [signed(seed) for seed, _ in steps]
        sigmas = [sigma for _, sigma in steps]
        self.seeds = torch.tensor(seeds, dtype=torch.int64, device=device)
        self.sigmas = torch.tensor(sigmas, dtype=torch.float32, device=device)
        self.num_changed = torch.zeros((), dtype=torch.int64, device=device)
