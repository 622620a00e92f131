"""Base plus noise in one pass: Triton on GPUs, C++ on CPUs. `twins` defines it."""

from collections.abc import Callable

import torch

from vllm.fork.kernels import choose
from vllm.perturb.kernels import randopt
from vllm.perturb.kernels.blocks import Layout, Noise

Backend = Callable[[torch.Tensor, torch.Tensor, Layout, Noise], None]


class Kernel:
    """A back end, behind checks that keep it inside its tensors."""

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend = backend
        self.name = name
        self.draws_parameters = name == "RandOpt"
        """Whether its noise can only be had for a whole weight at once."""

    @classmethod
    def for_device(cls, device: torch.device, scheme: str = "counter") -> "Kernel":
        if scheme == "randopt":
            return cls(randopt.perturb, "RandOpt")
        module, name = choose(device, __name__)
        return cls(module.perturb, name)

    def __call__(
        self, out: torch.Tensor, base: torch.Tensor, layout: Layout, noise: Noise
    ) -> None:
        """Write `base` plus noise to the layout's blocks of `out`. They may be one."""
        for tensor in (out, base):
            spec = tensor.shape, tensor.dtype, tensor.device
            if spec != layout.spec or not tensor.is_contiguous():
                raise ValueError(f"the layout is for a contiguous {layout.spec}")
        if not noise.steps:
            raise ValueError("there is no noise to add")
        self._backend(out, base, layout, noise)
