"""Find a model's decoder layers, and reflect their outputs during a PoC step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.poc import seeds
from vllm.poc.gpu_random import direction
from vllm.poc.kernels import Kernels
from vllm.utils import torch_utils

_CONTEXT_KEY = "poc"
_NUM_CACHED_BLOCKS = 4
_PREFILL_LAYER_PATHS = ("model.layers", "transformer.h", "layers")


def find_layers(model: nn.Module, num_layers: int) -> dict[int, nn.Module]:
    """This rank's decoder layers, by their index in the whole model.

    They are the one list of that length that owns KV cache or recurrent state, which
    sets them apart from a vision tower or a list of experts. A model may keep several
    lists of the same layers, and those count as one.
    """
    names: dict[tuple[nn.Module, ...], str] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            names.setdefault(tuple(module), name)
    lists = {name: nn.ModuleList(layers) for layers, name in names.items()}
    if len(lists) > 1:
        lists = {
            name: module
            for name, module in lists.items()
            if any(isinstance(child, AttentionLayerBase) for child in module.modules())
        }
    if len(lists) != 1:
        raise ValueError(
            f"--enable-poc does not work with {type(model).__name__}: it needs one "
            f"list of {num_layers} decoder layers, and found {sorted(lists) or 'none'}"
        )
    [layers] = lists.values()
    return {i: m for i, m in enumerate(layers) if not isinstance(m, PPMissingLayer)}


def reflects_in_prefill(model: nn.Module) -> bool:
    """The prefill scheme reflects only layers at the paths that the network looks in.

    That leaves out multimodal wrappers. The decode scheme reflects every model.
    """
    for path in _PREFILL_LAYER_PATHS:
        with suppress(AttributeError):
            attrgetter(path)(model)
            return True
    return False


@dataclass
class _Step:
    kernels: Kernels
    vectors: dict[torch.dtype, torch.Tensor]
    rows_reflected: list[int] = field(default_factory=list)


def is_poc_step() -> bool:
    return _CONTEXT_KEY in get_forward_context().additional_kwargs


def _reflect(x: torch.Tensor, row: int, first: bool) -> torch.Tensor:
    step: _Step = get_forward_context().additional_kwargs[_CONTEXT_KEY]
    if first:
        step.rows_reflected.append(row)
    # Some models keep their residual in float32.
    vectors = step.vectors.get(x.dtype, step.vectors[torch.float32])
    return step.kernels.reflect(x, vectors[row])


# Opaque to the compiler, which would drop the protocol's roundings. It finds the
# block's vectors as it runs, so a new block never recompiles.
torch_utils.direct_register_custom_op(
    "poc_reflect", _reflect, fake_impl=lambda x, row, first: x.new_empty(x.shape)
)


def _hook(row: int, layer: nn.Module, args: Any, output: Any) -> Any:
    def reflect(x: Any, first: bool = True) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"--enable-poc does not work with {type(layer).__name__}: "
                f"it returns {type(x).__name__} where PoC needs a tensor"
            )
        return torch.ops.vllm.poc_reflect(x, row, first)

    if not isinstance(output, tuple):
        return reflect(output)
    if len(output) == 1 or output[1] is None:
        return (reflect(output[0]), *output[1:])
    return (reflect(output[0]), reflect(output[1], first=False), *output[2:])


class Reflections:
    def __init__(
        self,
        layers: dict[int, nn.Module],
        hidden_size: int,
        device: torch.device,
        dtype: torch.dtype,
        kernels: Kernels,
    ) -> None:
        self._layers = layers
        self._kernels = kernels

        @lru_cache(_NUM_CACHED_BLOCKS)
        def vectors(block_hash: str | None) -> dict[torch.dtype, torch.Tensor]:
            # Made on the host, so that every rank and GPU model gets the same bits.
            exact = torch.zeros(
                len(layers), hidden_size, dtype=torch.float32, device="cpu"
            )
            if block_hash is not None:  # A zero vector reflects nothing.
                layer_seeds = [seeds.layer_seed(block_hash, index) for index in layers]
                exact = direction(torch.tensor(layer_seeds, device="cpu"), hidden_size)
            exact = torch_utils.async_tensor_h2d(exact, device)
            return {dtype: exact.to(dtype), torch.float32: exact}

        self._vectors = vectors

    @contextmanager
    def applied(self, block_hash: str | None) -> Iterator[None]:
        """Hook the layers for one forward pass. Chat never meets a hook."""
        step = _Step(self._kernels, self._vectors(block_hash))
        get_forward_context().additional_kwargs[_CONTEXT_KEY] = step
        with ExitStack() as hooks:
            for row, layer in enumerate(self._layers.values()):
                hooks.enter_context(layer.register_forward_hook(partial(_hook, row)))
            yield
        # A missed reflection would yield wrong vectors, and those are punished.
        if step.rows_reflected != [*range(len(self._layers))]:
            raise RuntimeError(
                "--enable-poc does not work with this model: it did not call each of "
                f"its {len(self._layers)} decoder layers once, in order"
            )
