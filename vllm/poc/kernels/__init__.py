"""The fused kernels: Triton on GPUs, C++ on CPUs. `twins` defines their results."""

import os
from collections.abc import Sequence
from typing import Protocol

import torch

from vllm.poc.spans import Span


class Backend(Protocol):
    """Unchecked kernels over contiguous tensors."""

    def fill_normal(self, out: torch.Tensor, spans: Sequence[Span]) -> None: ...

    def fill_rows(
        self, out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor
    ) -> None: ...

    def reflect(self, out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None: ...


class Kernels:
    """A back end's kernels, behind checks that keep them inside their tensors."""

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend = backend
        self.name = name

    @classmethod
    def for_device(cls, device: torch.device) -> "Kernels":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            from vllm.poc.kernels import cpp

            return cls(cpp, "C++")
        from vllm.poc.kernels import triton_kernels

        return cls(triton_kernels, "Triton")

    def fill_normal(self, out: torch.Tensor, spans: Sequence[Span]) -> None:
        """Write each span into the flattened `out`, cast to its dtype."""
        if not out.is_contiguous():
            raise ValueError("fill_normal needs a contiguous tensor")
        size = out.numel()
        for span in spans:
            if not 0 <= span.begin <= span.end <= span.length < 2**32:
                raise ValueError(f"{span} is outside its generator")
            if not 0 <= span.offset <= size - (span.end - span.begin):
                raise ValueError(f"{span} does not fit {size} elements")
        if spans:
            self._backend.fill_normal(out, spans)

    def fill_rows(
        self, out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor
    ) -> None:
        """Write `normal(seed)` into each of `rows`, which must be rows of `out`.

        Rows and seeds are on the device and are never read back, even to check them.
        """
        if out.ndim != 2 or not out.is_contiguous():
            raise ValueError("fill_rows needs a contiguous matrix")
        for given in (rows, seeds):
            if (given.shape, given.dtype, given.device) != (
                (rows.numel(),),
                torch.int64,
                out.device,
            ):
                raise ValueError("fill_rows needs an int64 seed per row, beside out")
        if rows.numel():
            self._backend.fill_rows(out, rows, seeds)

    def reflect(
        self, x: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`x - 2(x·v)v` along the last axis, with `v` rounded to the dtype of `x`.

        It makes a new tensor by default: a model may hold on to a layer's output.
        """
        if x.shape[-1:] != v.shape or x.device != v.device:
            raise ValueError(
                f"cannot reflect {tuple(x.shape)} on {x.device} "
                f"along {tuple(v.shape)} on {v.device}"
            )
        x = x.contiguous()
        if out is None:
            out = torch.empty_like(x)
        elif (out.shape, out.dtype, out.device) != (
            x.shape,
            x.dtype,
            x.device,
        ) or not out.is_contiguous():
            raise ValueError("out must be contiguous, and like x")
        if x.numel():
            self._backend.reflect(out, x, v.to(x.dtype).contiguous())
        return out
