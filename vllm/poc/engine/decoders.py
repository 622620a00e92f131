"""The decoders whose code PoC knows well enough to leave out some of their work.

Each of them only hands a layer's output to the next layer, and treats every position by
itself after the last layer's attention. A subclass may do otherwise, so only these very
classes count. Every other model runs its whole layers, as any does on the plain path.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Decoder(NamedTuple):
    module: str
    """The module that has the next two classes."""
    owner: str
    layer: str
    mlp: str
    """The layer's attribute that holds its MLP or its experts."""
    streams: tuple[int, int, int, int] | None = None
    """For a decoder with several residual streams, where a layer's arguments have the
    last layer's output, the streams, and the two sets of weights that mix them."""
    token_axis: int = 0
    defers_add: bool = True
    """Whether it is the next layer that adds a layer's output to the residual."""


_DECODERS = (
    # vLLM serves Llama with Transformers' classes, whose tensors have a batch axis.
    Decoder(
        "transformers.models.llama.modeling_llama",
        "LlamaModel",
        "LlamaDecoderLayer",
        "mlp",
        token_axis=1,
        defers_add=False,
    ),
    Decoder(
        "vllm.model_executor.models.minimax_m2",
        "MiniMaxM2Model",
        "MiniMaxM2DecoderLayer",
        "block_sparse_moe",
    ),
    Decoder(
        "vllm.models.deepseek_v4.nvidia.model",
        "DeepseekV4Model",
        "DeepseekV4DecoderLayer",
        "ffn",
        (0, 5, 3, 4),
    ),
    Decoder(
        "vllm.models.glm5next.common.model",
        "Glm5NextModel",
        "Glm5NextDecoderLayer",
        "mlp",
        (1, 2, 3, 4),
    ),
)


def recognise(
    model: nn.Module, layers: Mapping[int, nn.Module], config: "VllmConfig"
) -> Decoder | None:
    def matches(module: nn.Module, decoder: Decoder, name: str) -> bool:
        cls = type(module)
        return (cls.__module__, cls.__name__) == (decoder.module, name)

    for decoder in _DECODERS:
        owners: list[Any] = [
            m for m in model.modules() if matches(m, decoder, decoder.owner)
        ]
        if any(set(layers.values()) <= set(m.layers) for m in owners) and all(
            # Offloading replaces a layer's `forward`, to bring in its weights.
            matches(layer, decoder, decoder.layer) and "forward" not in vars(layer)
            for layer in layers.values()
        ):
            break
    else:
        return None
    # Adapters have tables with a row for each token. And experts that are to stay out
    # of the CUDA graphs would be captured with the operator that hides the last MLP.
    splits = config.compilation_config.splitting_ops or ()
    if config.lora_config or any("moe_forward" in name for name in splits):
        return None
    return decoder


@contextmanager
def replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give modules another `forward`."""
    # Upstream has rewritten some of Transformers' modules in this same way.
    rewritten = {m: vars(m)["forward"] for m in forwards if "forward" in vars(m)}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]
        for module, forward in rewritten.items():
            vars(module)["forward"] = forward
