"""What a list of terms adds to one block, when some of its terms may be low-rank.

However many low-rank terms there are, they cost one matrix product. Their weights are
first put on a grid that makes every partial sum exact in float32. So the product has
the same bits on any device, in any order of summation and under any parallelism.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
_GRID_BITS = 23
_LEAST_EXPONENT = -100  # Keeps the grid clear of subnormals, which devices may flush.


def block_elements(device: torch.device) -> int:
    """A CPU's block stays in its cache. A GPU's is large enough to hide a launch."""
    return 1 << 18 if device.type == "cpu" else 1 << 22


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
            first_row, first_col = row_block.sign_indices()
            down = self._kernels.signs(keys, name, ROWS, first_row, rows)
            across = self._kernels.signs(keys, name, COLUMNS, first_col, cols)
            with _true_float32():
                part = (down * weights).t() @ across
            yield part
