"""The compiled kernels of `csrc/sm120`, through their C entry point."""

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path

import torch

import vllm


class Problem(ctypes.Structure):
    """`sm120::Problem` of `csrc/sm120/problem.h`, which explains the fields."""

    _fields_ = (
        *(
            (name, c_void_p)
            for name in ("out", "a", "b", "a_scales", "b_scales", "offsets")
        ),
        *((name, c_int64) for name in ("out_stride", "a_stride", "b_stride")),
        ("a_scale_strides", c_int32 * 2),
        ("b_scale_strides", c_int32 * 3),
        *((name, c_int32) for name in ("m", "n", "k", "num_groups", "out_is_half")),
    )


def installed() -> Path | None:
    """Only a CUDA flavour that was built beside a suitable nvcc has the library."""
    paths = (Path(folder, "_sm120.so") for folder in vllm.__path__)
    return next((path for path in paths if path.exists()), None)


class Library:
    def __init__(self, path: Path) -> None:
        self.gemm = ctypes.CDLL(str(path)).sm120_gemm
        self.gemm.argtypes = (ctypes.POINTER(Problem), c_int32, c_void_p)
        self.gemm.restype = c_char_p

    def launch(self, problem: Problem, tile_rows: int, device: torch.device) -> None:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            error = self.gemm(problem, tile_rows, stream)
        if error:
            raise RuntimeError(f"the SM120 GEMM did not start: {error.decode()}")
