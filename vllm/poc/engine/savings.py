"""The work that this rank leaves out of a PoC step, on every path but the plain one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

from vllm.poc.engine import last_mlp
from vllm.poc.engine.decoders import recognise
from vllm.poc.engine.fusion import Fusion
from vllm.poc.engine.gates import Gates
from vllm.poc.engine.products import Products
from vllm.poc.engine.rows import Rows
from vllm.poc.kernels import Kernels
from vllm.v1.nonce import Path, Way

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Savings:
    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[int, nn.Module],
        gates: Gates,
        kernels: Kernels,
        config: "VllmConfig",
    ) -> None:
        self._last_mlp: nn.Module | None = None
        self._fusion: Fusion | None = None
        self.token_axis, mlps = 0, {}
        if decoder := recognise(model, layers, config):
            mlps = {i: getattr(layer, decoder.mlp) for i, layer in layers.items()}
            num_layers = config.model_config.get_total_num_hidden_layers()
            self._last_mlp = mlps.get(num_layers - 1)
            self.token_axis = decoder.token_axis
            if kernels.fuses and decoder.defers_add and Fusion.suits(layers):
                self._fusion = Fusion(decoder, layers, config.quant_config is not None)
        self._products = Products(mlps.values(), gates)

    def __str__(self) -> str:
        found = {
            "trimming the last MLP": self._last_mlp is not None,
            "fusing reflections": self._fusion,
            "skipping seeded gates": self._products,
        }
        return ", ".join(name for name, has in found.items() if has) or "no means"

    @property
    def fused_kernel(self) -> str | None:
        return self._fusion.kernel if self._fusion else None

    @property
    def has_own_kernels(self) -> bool:
        """Experts are hidden from chat's compiler too, but a dense MLP is not."""
        return self._last_mlp is not None and not hasattr(self._last_mlp, "experts")

    def uses_rows(self, way: Way) -> bool:
        return self._last_mlp is not None and way.path is not Path.PLAIN

    @contextmanager
    def applied(
        self,
        routes: torch.Tensor | None,
        is_seeded: bool,
        reflects: bool,
        rows: Rows | None,
    ) -> Iterator[tuple[torch.Tensor | None, bool]]:
        """For one forward pass. `is_seeded` says that no nonce keeps a gate's logits.

        Yields the routes to use, and whether the reflections are fused.
        """
        fusion = self._fusion if reflects else None
        skips = False
        if is_seeded and self._products and routes is not None:
            # Padding would keep logits that were never written, so it is seeded too.
            routes, skips = routes.clamp(min=0), True
        with ExitStack() as stack:
            stack.enter_context(self._products.applied(skips))
            if self._last_mlp is not None:
                stack.enter_context(last_mlp.applied(self._last_mlp, rows))
            if fusion:
                stack.enter_context(fusion.applied())
            yield routes, fusion is not None
