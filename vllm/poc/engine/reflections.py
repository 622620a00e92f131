"""Find a model's decoder layers, and reflect their outputs during a PoC step.

The protocol maps each layer's output `x` to `x - 2(x·v)v`, where `v` is a unit vector
seeded by the block hash and the layer's index. In this file a "block" is one of the
blockchain's, and a "replay" is that of a CUDA graph.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.poc import seeds
from vllm.poc.engine.rows import Rows
from vllm.poc.gpu_random import direction
from vllm.poc.kernels import Kernels
from vllm.utils import torch_utils

_CONTEXT_KEY = "poc"
_REPLAY_KEY = "poc_replay"
_NUM_CACHED_BLOCKS = 4
_PREFILL_LAYER_PATHS = ("model.layers", "transformer.h", "layers")
_OUT_OF_ORDER = (
    "--enable-poc does not work with this model: it did not call each of its decoder "
    "layers once, in order"
)

Vectors = dict[torch.dtype, torch.Tensor]
"""A row for each of this rank's layers, in each dtype that a layer may return."""


def find_layers(model: nn.Module, num_layers: int) -> dict[int, nn.Module]:
    """This rank's decoder layers, by their index in the whole model.

    They are the one `ModuleList` of `num_layers` modules that owns KV cache or
    recurrent state, which sets them apart from a vision tower or a list of experts.
    Several lists of the same layers count as one, and lists nested in them are ignored.
    """
    names: dict[tuple[nn.Module, ...], str] = {}
    for name, module in model.named_modules():
        nested = any(name.startswith(f"{outer}.") for outer in names.values())
        if (
            isinstance(module, nn.ModuleList)
            and len(module) == num_layers
            and not nested
        ):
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
    """Whether the prefill scheme reflects this model's layers at all.

    The network's engine looks for layers only at a few attribute paths, and ours must
    match it. That leaves out multimodal wrappers. The decode scheme reflects every
    model.
    """
    for path in _PREFILL_LAYER_PATHS:
        with suppress(AttributeError):
            attrgetter(path)(model)
            return True
    return False


@dataclass
class _Step:
    kernels: Kernels
    vectors: Vectors
    last_rows: Rows | None
    num_reflected: int = 0


class Turn(NamedTuple):
    """What it takes to reflect one layer's output."""

    kernels: Kernels
    vector_for: Callable[[torch.Tensor], torch.Tensor]
    rows: Rows | None
    """The only rows that will be read."""


def next_turn() -> Turn:
    step: _Step = get_forward_context().additional_kwargs[_CONTEXT_KEY]
    exact = step.vectors[torch.float32]
    # A surplus call wraps around here, and `Reflections.applied` then raises.
    row = step.num_reflected % len(exact)
    step.num_reflected += 1
    return Turn(
        step.kernels,
        # Some models keep their residual in float32.
        lambda x: step.vectors.get(x.dtype, exact)[row],
        step.last_rows if row == len(exact) - 1 else None,
    )


def expect_turn(row: int) -> None:
    if get_forward_context().additional_kwargs[_CONTEXT_KEY].num_reflected != row:
        raise RuntimeError(_OUT_OF_ORDER)


def _reflect(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    kernels, vector_for, rows = next_turn()
    if rows is None or not rows.is_whole(outputs[0]):
        return [kernels.reflect(x, vector_for(x)) for x in outputs]
    few = map(rows.gather, outputs)
    return [rows.spread(kernels.reflect(x, vector_for(x))) for x in few]


# The compiler cannot see into a custom op, so it cannot fuse away the protocol's
# roundings. The op counts its calls to know the layer, so every layer has the same
# graph, which is compiled once.
torch_utils.direct_register_custom_op(
    "poc_reflect_next",
    _reflect,
    fake_impl=lambda outputs: [x.new_empty(x.shape) for x in outputs],
)


def _hook(row: int, layer: nn.Module, args: Any, output: Any) -> Any:
    members = output if isinstance(output, tuple) else (output,)
    wanted = [members[0], *(x for x in members[1:2] if x is not None)]
    for x in wanted:
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"--enable-poc does not work with {type(layer).__name__}: "
                f"it returns {type(x).__name__} where PoC needs a tensor"
            )
    if torch.compiler.is_compiling():
        reflected = torch.ops.vllm.poc_reflect_next(wanted)
    else:
        expect_turn(row)
        reflected = _reflect(wanted)
    if not isinstance(output, tuple):
        return reflected[0]
    return (*reflected, *output[len(wanted) :])


class Reflections:
    """The reflection vectors of this rank's layers.

    For the fast path, each block hash's vectors are copied into the same tensors,
    because a CUDA graph reads fixed addresses.
    """

    def __init__(
        self,
        layers: dict[int, nn.Module],
        hidden_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._layers = layers
        self._dtypes = {dtype, torch.float32}
        self._vectors: Vectors = {}
        self._loaded: str | None = None

        @lru_cache(_NUM_CACHED_BLOCKS)
        def exact(block_hash: str | None) -> torch.Tensor:
            if block_hash is None:
                shape = len(layers), hidden_size
                return torch.zeros(shape, dtype=torch.float32, device=device)
            # Made on the host, so that every rank and GPU model gets the same bits.
            layer_seeds = [seeds.layer_seed(block_hash, index) for index in layers]
            vectors = direction(torch.tensor(layer_seeds, device="cpu"), hidden_size)
            return torch_utils.async_tensor_h2d(vectors, device)

        self._exact = exact

    def vectors(self, block_hash: str | None) -> Vectors:
        """A block hash's vectors. None gives zeros, which change no output."""
        exact = self._exact(block_hash)
        return {dtype: exact.to(dtype, copy=True) for dtype in self._dtypes}

    def load(self, block_hash: str | None) -> Vectors:
        """The same, at the fixed addresses."""
        if not self._vectors:
            self._vectors = self.vectors(block_hash)
        elif block_hash != self._loaded:
            for table in self._vectors.values():
                table.copy_(self._exact(block_hash))
        self._loaded = block_hash
        return self._vectors

    @contextmanager
    def applied(
        self, vectors: Vectors, kernels: Kernels, rows: Rows | None, is_fused: bool
    ) -> Iterator[None]:
        """Hook the layers for one forward pass. Chat steps run without hooks.

        Of the last layer only `rows` are reflected. If `is_fused`, the layers before it
        are left to `fusion`.
        """
        step = _Step(kernels, vectors, rows)
        get_forward_context().additional_kwargs[_CONTEXT_KEY] = step
        numbered = list(enumerate(self._layers.values()))
        with ExitStack() as hooks:
            for row, layer in numbered[-1:] if is_fused else numbered:
                hooks.enter_context(layer.register_forward_hook(partial(_hook, row)))
            yield
        # A missed reflection would give wrong vectors, which the network punishes.
        if not ran_all(step.num_reflected, len(self._layers)):
            raise RuntimeError(_OUT_OF_ORDER)


def mark_as_replay() -> None:
    """Excuse this step from `ran_all`: a replayed CUDA graph runs no Python.

    The graph's calls were counted when it was captured.
    """
    get_forward_context().additional_kwargs[_REPLAY_KEY] = True


def ran_all(count: int, expected: int) -> bool:
    is_replay = _REPLAY_KEY in get_forward_context().additional_kwargs
    return count == expected or (is_replay and not count)
