"""One rank's weights, and what the API server and the exporter may ask of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm.perturb.kernels import Kernel
from vllm.perturb.kernels.blocks import Noise
from vllm.perturb.layers import PackedLayer, PlainLayer
from vllm.perturb.pieces import Piece, Refusal
from vllm.perturb.state import Step


@dataclass
class RankWeights:
    layers: list[PlainLayer | PackedLayer]
    kernel: Kernel
    device: torch.device
    names: list[str]
    """Of every tensor that the checkpoint offered."""
    same_as: dict[str, str]
    computed: list[str]

    def describe(self) -> dict[str, Any]:
        weights = [weight for layer in self.layers for weight in layer.weights]
        return {
            "names": self.names,
            "touched": sorted({p.name for weight in weights for p in weight.pieces}),
            "same_as": self.same_as,
            "computed": self.computed,
            "num_elements": sum(w.plan.num_elements for w in weights if w.plan),
        }

    def write(self, steps: Sequence[Step]) -> int:
        """Make the weights the base plus `steps`. Returns how many elements differ."""
        noise = Noise(steps, self.device)
        for layer in self.layers:
            layer.write(self.kernel, noise)
        return int(noise.num_changed)

    def stale_layer(self) -> str | None:
        """A packed layer whose live weights do not follow from its base, if any."""
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                try:
                    if not layer.is_reproduced(self.kernel):
                        return layer.name
                except Exception as error:
                    error.add_note(f"Perturbation was packing {layer.name} again.")
                    raise
        return None

    def check_store(self) -> None:
        if name := self.stale_layer():
            raise Refusal(
                f"{name} was updated by other means and then packed, so it cannot "
                "become the base; restart the server on the new checkpoint"
            )

    def store(self) -> None:
        for layer in self.layers:
            layer.store(self.kernel)

    def read(self, names: Sequence[str]) -> list[tuple[Piece, torch.Tensor]]:
        """This rank's share of these checkpoint tensors, as they now are."""
        wanted, found = set(names), []
        for layer in self.layers:
            if any(p.name in wanted for w in layer.weights for p in w.pieces):
                found += [
                    (piece, piece.in_weight(tensor).to("cpu", copy=True))
                    for weight, tensor in layer.current(self.kernel)
                    for piece in weight.pieces
                    if piece.name in wanted
                ]
        return found
