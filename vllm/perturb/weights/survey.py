"""Save the base between a model's load and its processing, then sort its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from vllm.config.perturb import PerturbConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.perturb.errors import Refusal
from vllm.perturb.kernels.blocks import DTYPES
from vllm.perturb.weights.layers import (
    PackedLayer,
    PlainLayer,
    StandIn,
    same_bits,
    tensors_of,
)
from vllm.perturb.weights.pieces import Dim, Piece, make_layout
from vllm.perturb.weights.placement import Placement
from vllm.perturb.weights.recorder import Recorder
from vllm.perturb.weights.selection import is_scale, is_selected, may_be_low_rank
from vllm.perturb.weights.weight import Weight

# A new tensor this large beside a weight is taken for a copy of it, not for scales.
_COPY_SHARE = 1 / 4


def _method(module: nn.Module) -> QuantizeMethodBase | None:
    method = getattr(module, "quant_method", None)
    return method if isinstance(method, QuantizeMethodBase) else None


def _matrices(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, RoutedExperts):
        return "w13_weight", "w2_weight"
    return ("weight",) if isinstance(module, LinearBase) else ()


@dataclass
class LoadedLayer:
    """A module with a parameter that gets noise."""

    name: str
    module: nn.Module
    pieces: dict[str, list[Piece]]
    """For each parameter that no earlier module shares."""
    matrices: tuple[str, ...] = ()
    """The parameters by which it multiplies each token, if it is such a layer."""
    _weights: dict[str, Weight] = field(default_factory=dict)
    _stand_in: StandIn | None = None

    def _to_save(self) -> dict[str, torch.Tensor]:
        # Packing again takes all of the layer's parameters.
        keys = [k for k, found in self.pieces.items() if found or _method(self.module)]
        return {key: self.module.get_parameter(key).data for key in keys}

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._to_save().values())

    def save(self, placement: Placement) -> None:
        for key, tensor in self._to_save().items():
            low_rank = frozenset(
                piece.name
                for piece in self.pieces[key]
                if key in self.matrices
                and len(piece.shape) > 1
                and may_be_low_rank(piece.name)
            )
            self._weights[key] = Weight(
                placement.keep(tensor), self.pieces[key], low_rank=low_rank
            )
        if _method(self.module):
            self._stand_in = StandIn(self.module, list(self._weights))

    @property
    def low_rank_weights(self) -> dict[str, Weight]:
        return {key: w for key, w in self._weights.items() if w.low_rank}

    def _as_loaded(self, key: str) -> torch.Tensor | None:
        """The live tensor, if processing at most transposed it."""
        if (live := self.module._parameters.get(key)) is None:
            return None
        view = (
            live.data.t() if live.dim() == 2 and not live.is_contiguous() else live.data
        )
        is_kept = view.is_contiguous() and same_bits(view, self._weights[key].base)
        return view if is_kept else None

    def _derives_more(self, noisy: dict[str, Weight]) -> bool:
        if self._stand_in is None:
            return False
        if any(is_scale(p.name) for weight in noisy.values() for p in weight.pieces):
            return True
        # A back end that rescaled these weights to themselves may not do so to others.
        is_fp8 = any(w.base.dtype == torch.float8_e4m3fn for w in noisy.values())
        if is_fp8 and any(
            self._as_loaded(k) is None for k in self._weights.keys() - noisy
        ):
            return True
        largest = max(weight.base.nbytes for weight in self._weights.values())
        return any(
            key not in self._stand_in.keys and tensor.nbytes >= _COPY_SHARE * largest
            for key, tensor in tensors_of(self.module).items()
        )

    def finish(
        self, scales: Mapping[str, torch.Tensor], device: torch.device
    ) -> PlainLayer | PackedLayer:
        """Call this once the model is processed."""
        noisy = {key: w for key, w in self._weights.items() if w.pieces}
        plain = []
        for key, weight in noisy.items():
            base, live = weight.base, self.module._parameters.get(key)
            is_transposed = (
                live is not None
                and live.dim() == 2
                and (live.shape[::-1], live.stride()[::-1])
                == (base.shape, base.stride())
                and not live.is_contiguous()
            )
            like = base.new_empty((), device=device).expand(base.shape)
            weight.layout = make_layout(like, weight.pieces, scales, is_transposed)
            view = self._as_loaded(key)
            if view is not None and view.device == device:
                plain.append((weight, view))
        if len(plain) == len(noisy) and not self._derives_more(noisy):
            return PlainLayer(plain)
        size = sum(w.base.nbytes for w in noisy.values() if w.base.dim() > 1)
        in_sight = sum(tensor.nbytes for tensor in tensors_of(self.module).values())
        if self._stand_in is None or in_sight < _COPY_SHARE * size:
            raise cannot_refresh(self.name)
        return PackedLayer(
            self.name, self.module, self._stand_in, self._weights, device
        )


def cannot_refresh(name: str) -> Refusal:
    return Refusal(
        f"the back end keeps {name} in a form that cannot be refreshed; choose another "
        "back end, or leave those tensors out with --perturb-exclude"
    )


def _whole(name: str, param: torch.Tensor) -> Piece:
    return Piece(name, tuple(param.shape), 0, 0, (Dim(param.numel(), 1, 1),))


def survey(
    model: nn.Module, recorder: Recorder, config: PerturbConfig
) -> tuple[list[LoadedLayer], list[str]]:
    """The layers that get noise, and the parameters that a loader computed."""
    towers = model._tower_model_names if supports_multimodal(model) else ()
    encoders = tuple(f"{name}." for name in towers)
    layers, computed, seen = [], [], set()
    for prefix, module in model.named_modules():
        method = _method(module)
        is_quantised = method and not type(method).__name__.startswith("Unquantized")
        if method is not None and method.uses_meta_device:
            raise Refusal(
                f"{prefix} is quantised as it loads; serve a quantised checkpoint"
            )
        selected: dict[str, list[Piece]] = {}
        for key, param in module.named_parameters(recurse=False):
            if param.is_meta or (address := param.data_ptr()) in seen:
                continue
            if param.numel():
                seen.add(address)
            name = f"{prefix}.{key}".lstrip(".")
            traced = recorder.pieces_of(param.data)
            pieces = [
                piece
                for piece in traced or [_whole(name, param)]
                if param.numel()
                and is_selected(config, piece.name, name.startswith(encoders))
            ]
            if pieces and param.dtype not in DTYPES:
                if is_quantised and not is_scale(pieces[0].name):
                    raise Refusal(
                        f"{pieces[0].name} is packed as {param.dtype}, which noise "
                        "would corrupt; serve a 16-bit or FP8 checkpoint, or leave the "
                        "packed tensors out with --perturb-exclude"
                    )
                pieces = []
            elif pieces and not traced:
                # Scales that a checkpoint lacks hold defaults, and are no weights.
                is_weight = not is_scale(name)
                computed += [name] * is_weight
                if not (
                    is_weight and config.noise == "randopt" and param.is_contiguous()
                ):
                    pieces = []
            selected[key] = pieces
        if any(selected.values()):
            matrices = () if f"{prefix}.".startswith(encoders) else _matrices(module)
            layers.append(LoadedLayer(prefix, module, selected, matrices))
    return layers, computed
