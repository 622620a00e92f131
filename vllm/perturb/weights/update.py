"""What a list of terms adds to one block, when some of its terms may be low-rank.

However many low-rank terms there are, they cost one matrix product. Their weights are
first put on a grid that makes every partial sum exact in float32. So the product has
the same bits on any device, in any order of summation and under any parallelism.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import frexp, fsum, sqrt

import torch

from vllm.perturb.kernels import Kernel
from vllm.perturb.kernels.blocks import Block, Layout, Noise, signed
from vllm.perturb.kernels.sign_twins import COLUMNS, ROWS
from vllm.perturb.kernels.signs import SignKernels
from vllm.perturb.state import Step
from vllm.perturb.weights.row_blocks import RowBlock

# More components than this would leave each too few steps of the grid.
_COMPONENTS_PER_PRODUCT = 4096
_COMPONENTS_IN_CACHE = 256
_SMALL_BLOCK, _LARGE_BLOCK = 1 << 18, 1 << 22
_GRID_BITS = 23
_LEAST_EXPONENT = -100  # Keeps the grid clear of subnormals, which devices may flush.


def block_elements(device: torch.device, num_components: int = 0) -> int:
    """A GPU's block is large enough to hide a launch, and a CPU's stays in its cache.

    But each block makes its columns' signs anew, which many components make the
    greater cost.
    """
    if device.type != "cpu":
        return _LARGE_BLOCK
    return min(_LARGE_BLOCK, max(_SMALL_BLOCK, num_components << 12))


def _on_grid(weights: Sequence[float]) -> list[float]:
    _, exponent = frexp(fsum(map(abs, weights)))
    unit = 2.0 ** (max(exponent, _LEAST_EXPONENT) - _GRID_BITS)
    return [round(weight / unit) * unit for weight in weights]


@contextmanager
def _true_float32() -> Iterator[None]:
    """TF32, which a user may have allowed, would round the weights."""
    allowed = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(allowed)


class Update(Noise):
    """As a `Noise`, it is the list's full-rank terms."""

    def __init__(self, steps: Sequence[Step], device: torch.device) -> None:
        full_rank = [(step[0], step[1]) for step in steps if len(step) == 2]
        super().__init__(full_rank, device)
        self._device = device
        self._full_rank = Noise(full_rank, device)  # Its count of changes is not used.
        self._kernels = SignKernels.for_device(device)
        # The two terms of an antithetic pair share their signs, so they merge here.
        weights: dict[tuple[int, int], float] = defaultdict(float)
        for seed, sigma, rank in (step for step in steps if len(step) == 3):
            for component in range(rank):
                weights[signed(seed), component] += sigma / sqrt(rank)
        keys, values = list(weights), list(weights.values())
        self.num_components = len(keys)
        self._products = []
        for start in range(0, len(keys), _COMPONENTS_PER_PRODUCT):
            part = slice(start, start + _COMPONENTS_PER_PRODUCT)
            column = torch.tensor(_on_grid(values[part]), dtype=torch.float32)[:, None]
            self._products.append(
                (torch.tensor(keys[part], device=device), column.to(device))
            )

    @property
    def has_low_rank(self) -> bool:
        return bool(self._products)

    def moves(self, row_block: RowBlock) -> bool:
        return bool(self.steps) or (self.has_low_rank and row_block.takes_low_rank)

    def of(self, row_block: RowBlock, kernel: Kernel) -> torch.Tensor:
        """The float32 sum of the terms, in real units, on a block that it `moves`."""
        parts = self._parts(row_block, kernel)
        total = next(parts)
        for part in parts:
            total += part
        return total

    def _parts(self, row_block: RowBlock, kernel: Kernel) -> Iterator[torch.Tensor]:
        rows, cols, _, _, _, name, index, index_stride, *_ = row_block.block
        if self.steps:
            part = torch.zeros(rows, cols, dtype=torch.float32, device=self._device)
            layout = Layout(
                part, [Block(rows, cols, 0, cols, 1, name, index, index_stride)]
            )
            kernel(part, part, layout, self._full_rank)
            yield part
        for keys, weights in self._products if row_block.takes_low_rank else ():
            yield self._product(row_block, keys, weights)

    def _product(
        self, row_block: RowBlock, keys: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        block, (first_row, first_col) = row_block.block, row_block.sign_indices()
        size = _COMPONENTS_IN_CACHE if self._device.type == "cpu" else len(keys)
        total = torch.empty(
            block.rows, block.cols, dtype=torch.float32, device=self._device
        )
        with _true_float32():
            for start in range(0, len(keys), size):
                signs = partial(
                    self._kernels.signs, keys[start : start + size], block.name
                )
                down = signs(ROWS, first_row, block.rows)
                across = signs(COLUMNS, first_col, block.cols)
                shorter = down if block.rows < block.cols else across
                shorter.mul_(weights[start : start + size])
                total.addmm_(down.t(), across, beta=int(start > 0))
        return total

    def of_parameter(self, layout: Layout, kernel: Kernel) -> torch.Tensor:
        """The same on a whole weight, for a kernel that `draws_parameters`."""
        shape, _, device = layout.spec
        total = torch.zeros(shape, dtype=torch.float32, device=device)
        wide = Layout(total, layout.blocks, None, layout.is_transposed)
        kernel(total, total, wide, self._full_rank)
        return total
