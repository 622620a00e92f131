"""The GEMMs as torch ops. `twins` defines their results.

Operands are E4M3 with K innermost. Scales are float32, one per 1x128 of the activations
and per 128x128 of the weights, with any strides. A scale's dimension of size 1 is
shared, which gives per-token and per-tensor scaling.

The ops read nothing back from the device and allocate only their result, from torch's
allocator, so CUDA graphs can capture them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm.sm120.library import Problem

BLOCK = 128
FP8 = torch.float8_e4m3fn
OUT_DTYPES = (torch.bfloat16, torch.float16)
TILE_ROWS = (32, 64, 128)

Launch = Callable[[Problem, int, torch.device], None]


def tile_rows_for(rows_per_group: int) -> int:
    """Every tile gives the same bits. Small ones spread the weights over more SMs."""
    small, medium, large = TILE_ROWS
    return small if rows_per_group <= 64 else medium if rows_per_group <= 256 else large


@torch.library.custom_op("sm120::scaled_mm", mutates_args=())
def scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`a` [M, K] times the transpose of `b` [N, K]."""
    raise RuntimeError(f"the SM120 kernels are not loaded for {a.device}")


@torch.library.custom_op("sm120::grouped_scaled_mm", mutates_args=["out"])
def grouped_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    offsets: Tensor,
    rows_per_group: int,
) -> None:
    """Rows `offsets[g]:offsets[g + 1]` of `a` [M, K] go through `b[g]` [N, K].

    Other rows of `out` are left alone. `rows_per_group` is a guess that picks the tile.
    """
    raise RuntimeError(f"the SM120 kernels are not loaded for {a.device}")


def _check(a: Tensor, b: Tensor, b_ndim: int, out_dtype: torch.dtype) -> None:
    if a.dtype != FP8 or b.dtype != FP8:
        raise ValueError(f"operands must be {FP8}, not {a.dtype} and {b.dtype}")
    if out_dtype not in OUT_DTYPES:
        raise ValueError(f"the output must be bfloat16 or float16, not {out_dtype}")
    if a.ndim != 2 or b.ndim != b_ndim or a.shape[1] != b.shape[-1]:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    if a.shape[1] % BLOCK or not a.shape[1]:
        raise ValueError(f"K must be a positive multiple of {BLOCK}, not {a.shape[1]}")


def _check_groups(out: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> None:
    _check(a, b, 3, out.dtype)
    num_groups, n, _ = b.shape
    if out.shape != (a.shape[0], n) or n % 2:
        raise ValueError(
            f"out must be {(a.shape[0], n)} with N even, not {tuple(out.shape)}"
        )
    if (offsets.dtype, offsets.shape) != (torch.int32, (num_groups + 1,)):
        raise ValueError(f"offsets must be {num_groups + 1} values of int32")


@scaled_mm.register_fake
def _(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, out_dtype: torch.dtype
) -> Tensor:
    _check(a, b, 2, out_dtype)
    return a.new_empty((a.shape[0], b.shape[0]), dtype=out_dtype)


@grouped_scaled_mm.register_fake
def _(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    offsets: Tensor,
    rows_per_group: int,
) -> None:
    _check_groups(out, a, b, offsets)


def _row_stride(name: str, matrix: Tensor, alignment_bytes: int) -> int:
    num_rows, width = matrix.shape
    # Torch leaves the stride of a single row arbitrary.
    stride = matrix.stride(0) if num_rows > 1 else width
    if matrix.stride(1) != 1 or stride < width:
        raise ValueError(f"{name} must be row-major, but has strides {matrix.stride()}")
    if (matrix.data_ptr() | stride * matrix.itemsize) % alignment_bytes:
        raise ValueError(f"the rows of {name} must be {alignment_bytes}-byte aligned")
    return stride


def _scale_strides(name: str, scales: Tensor, *shape: int) -> tuple[int, ...]:
    if scales.dtype != torch.float32:
        raise ValueError(f"{name} must be float32, not {scales.dtype}")
    if scales.numel() == 1:
        return (0,) * len(shape)
    if scales.ndim != len(shape) or any(
        size not in (1, full) for size, full in zip(scales.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {shape}, not {tuple(scales.shape)}")
    strides = scales.expand(shape).stride()
    if max(strides) >= 2**31:
        raise ValueError(f"the strides of {name} must be below 2**31")
    return strides


def _problem(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    offsets: Tensor | None,
) -> Problem:
    tensors = (out, a, b, a_scales, b_scales, offsets)
    if len(devices := {str(t.device) for t in tensors if t is not None}) > 1:
        raise ValueError(f"tensors must be on one device, not {sorted(devices)}")
    if offsets is not None and not offsets.is_contiguous():
        raise ValueError("offsets must be contiguous")
    (m, k), (*groups, n, _) = a.shape, b.shape
    if max(m, n, k) > 2**30:
        raise ValueError(f"M, N and K must not exceed 2**30, but are {(m, n, k)}")
    if groups and not b.is_contiguous():
        raise ValueError(f"b must be contiguous, but has strides {b.stride()}")
    b_strides = _scale_strides(
        "b_scales", b_scales, *groups, -(-n // BLOCK), k // BLOCK
    )
    return Problem(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        out_stride=_row_stride("out", out, 4),
        a_stride=_row_stride("a", a, 16),
        b_stride=_row_stride("b", b.flatten(0, -2), 16),
        a_scale_strides=_scale_strides("a_scales", a_scales, m, k // BLOCK),
        b_scale_strides=b_strides if groups else (0, *b_strides),
        m=m,
        n=n,
        k=k,
        num_groups=groups[0] if groups else 1,
        out_is_half=out.dtype == torch.float16,
    )


def implement(launch: Launch, device_type: str = "cuda") -> None:
    """Make the ops call `launch`, which is normally `Library.launch`."""

    @scaled_mm.register_kernel(device_type)
    def _(
        a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, out_dtype: torch.dtype
    ) -> Tensor:
        _check(a, b, 2, out_dtype)
        m, n = a.shape[0], b.shape[0]
        # The kernels write pairs of columns, so N is rounded up to even.
        out = a.new_empty((m, n + n % 2), dtype=out_dtype)
        if out.numel():
            problem = _problem(out, a, b, a_scales, b_scales, None)
            launch(problem, tile_rows_for(m), a.device)
        return out[:, :n].clone(memory_format=torch.contiguous_format) if n % 2 else out

    @grouped_scaled_mm.register_kernel(device_type)
    def _(
        out: Tensor,
        a: Tensor,
        b: Tensor,
        a_scales: Tensor,
        b_scales: Tensor,
        offsets: Tensor,
        rows_per_group: int,
    ) -> None:
        _check_groups(out, a, b, offsets)
        if out.numel() and b.numel():
            problem = _problem(out, a, b, a_scales, b_scales, offsets)
            launch(problem, tile_rows_for(rows_per_group), a.device)
