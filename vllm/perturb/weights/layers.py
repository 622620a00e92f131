"""How base plus noise reaches what a layer's kernels read.

Noise is added to weights as they were loaded, before a back end packs or requantises
them. Most are left as loaded, and one kernel writes straight into them. For the others
the back end packs again, on a stand-in for the layer, and the result is copied over.
Either way, no live tensor moves.
"""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from vllm.perturb.kernels import Kernel
from vllm.perturb.kernels.blocks import Noise
from vllm.perturb.weights.weight import Weight, as_bits

T = TypeVar("T")


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(as_bits(a), as_bits(b.to(a.device)))


def detached(owner: T) -> T:
    """A shallow copy with its own containers, so that rebinding spares `owner`."""
    twin = copy.copy(owner)
    for key, value in vars(twin).items():
        if isinstance(value, dict | set | list):
            vars(twin)[key] = copy.copy(value)
    return twin


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    found = vars(module) | module._buffers | module._parameters
    return {k: v.data for k, v in found.items() if isinstance(v, torch.Tensor)}


class PlainLayer:
    """One whose kernels read its weights as loaded."""

    def __init__(self, weights: list[tuple[Weight, torch.Tensor]]) -> None:
        self._live = weights
        self.weights = [weight for weight, _ in weights]

    def served(self) -> list[torch.Tensor]:
        return [live for _, live in self._live]

    def write(self, kernel: Kernel, noise: Noise) -> None:
        for weight, live in self._live:
            weight.write(live, kernel, noise)

    def current(self, kernel: Kernel) -> Iterator[tuple[Weight, torch.Tensor]]:
        return iter(self._live)

    def store(self, kernel: Kernel) -> None:
        for weight, live in self._live:
            weight.store(live)


class StandIn:
    """A layer as it was before its back end processed it, less its own weights."""

    def __init__(self, module: nn.Module, keys: list[str]) -> None:
        self.keys = set(tensors_of(module))
        self.attributes = {
            k: v for k, v in vars(module).items() if not isinstance(v, dict)
        }
        self._module: Any = detached(module)
        self._module.quant_method = detached(module.quant_method)
        self._module._buffers = _cloned(module._buffers)
        self._kinds: dict[str, tuple[Any, dict[str, Any]]] = {}
        for key in keys:
            param = self._module._parameters[key]
            self._kinds[key] = type(param), dict(vars(param))
            self._module._parameters[key] = None

    def process(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        module = detached(self._module)
        module.quant_method = detached(module.quant_method)
        module._buffers = _cloned(module._buffers)
        for key, data in weights.items():
            param = module._parameters[key] = nn.Parameter(data, requires_grad=False)
            param.__class__, attributes = self._kinds[key]
            vars(param).update(attributes)
        module.quant_method.process_weights_after_loading(module)
        return module


def _cloned(buffers: dict[str, Any]) -> dict[str, Any]:
    return {k: v if v is None else v.clone() for k, v in buffers.items()}


class PackedLayer:
    """One whose back end packed or requantised its weights, or derived others."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        stand_in: StandIn,
        weights: dict[str, Weight],
        device: torch.device,
    ) -> None:
        self.name = name
        self.weights = list(weights.values())
        self._module = module
        self._stand_in = stand_in
        self._by_key = weights
        self._device = device
        self._noise = Noise((), device)

    def served(self) -> list[torch.Tensor]:
        found = dict(self._module.named_parameters(recurse=False))
        # A back end's own parameters may be scratch space, unless it renamed them all.
        keys = found.keys() & self._by_key or found
        return [found[key].data for key in sorted(keys)]

    def _loaded(self, kernel: Kernel, noise: Noise) -> dict[str, torch.Tensor]:
        return {
            key: w.write(torch.empty_like(w.base, device=self._device), kernel, noise)
            for key, w in self._by_key.items()
        }

    def write(self, kernel: Kernel, noise: Noise) -> None:
        processed = self._stand_in.process(self._loaded(kernel, noise))
        live, inherited = tensors_of(self._module), self._stand_in.attributes
        for key, tensor in tensors_of(processed).items():
            # What it merely inherited may have been replaced since, as the KV cache is.
            if key in live and getattr(processed, key) is not inherited.get(key):
                live[key].copy_(tensor)
        for key, value in vars(processed).items():
            if type(value) is float and "scale" in key:  # Attention keeps host copies.
                setattr(self._module, key, value)
        self._noise = noise

    def current(self, kernel: Kernel) -> Iterator[tuple[Weight, torch.Tensor]]:
        loaded = self._loaded(kernel, self._noise)
        return zip(self.weights, loaded.values(), strict=True)

    def is_reproduced(self, kernel: Kernel) -> bool:
        """Whether packing again gives the very weights that are being served."""
        loaded = self._loaded(kernel, self._noise)
        again = tensors_of(self._stand_in.process(loaded))
        return all(
            key in again and same_bits(param.data, again[key])
            for key, param in self._module.named_parameters(recurse=False)
        )

    def store(self, kernel: Kernel) -> None:
        for weight, tensor in self.current(kernel):
            weight.store(tensor)
        self._noise = Noise((), self._device)
