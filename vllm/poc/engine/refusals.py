"""Refuse the models that would run under PoC, but whose results could be wrong.

They are recognised by upstream's class names. If upstream renames one, start-up fails
here, because a check that silently matched nothing would let wrong vectors be
published.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from vllm.model_executor.models import ModelRegistry

# These models apply the final norm in the LM head, which PoC does not run.
_NORM_IN_THE_HEAD = frozenset(
    f"{name}ForCausalLM" for name in ("KimiLinear", "MiMo", "Step3p5", "Step5")
)
_EARLIER_TOKENS = (
    "it reads earlier tokens from the request, where a nonce has placeholders"
)
_SKIPPED_POSITIONS = (
    "its last layers skip positions, unless --no-swa-bounded-replay is given"
)


def _deepseek_v41(model: Any) -> str | None:
    if model.token_lookback_depth:
        return _EARLIER_TOKENS
    # HY-V4-Flash shares this model state, but has no layers that skip positions.
    if (
        "HYV4Flash" not in type(model).__name__
        and model.decoder_replay_layers is not None
    ):
        return _SKIPPED_POSITIONS
    return None


def _qwen4(model: Any) -> str | None:
    return _EARLIER_TOKENS if model.config.get_text_config().ple_layer_ids else None


# A model may bring a "model state" class that makes further inputs from a request's
# tokens, which for a nonce are placeholders. Each known class is listed with a function
# that gives the reason to refuse it, or None. Any other class is refused.
_MAKERS_OF_INPUTS: dict[str, Callable[[Any], str | None]] = {
    "DeepseekV41ModelState": _deepseek_v41,
    "DeepseekV41MetadataGraphModelState": _deepseek_v41,
    "Qwen4ExpModelState": _qwen4,
    # It makes only input embeddings, which a nonce replaces.
    "LongcatNgramModelState": lambda model: None,
}


def _obstacles_of_state(model: Any) -> Iterator[str | None]:
    if not hasattr(model, "get_model_state_cls"):
        return
    for state in model.get_model_state_cls().__mro__:
        common = state.__module__.startswith("vllm.v1.worker.")
        if "prepare_inputs" in vars(state) and not common:
            test = _MAKERS_OF_INPUTS.get(state.__name__)
            yield test(model) if test else f"{state.__name__} makes inputs of its own"


def _obstacle(module: nn.Module) -> str | None:
    if any(cls.__name__ in _NORM_IN_THE_HEAD for cls in type(module).__mro__):
        return "it applies its final norm in the LM head"
    if getattr(module, "token_lookback_depth", 0):
        return _EARLIER_TOKENS
    if getattr(module, "decoder_replay_layers", None) is not None:
        return _SKIPPED_POSITIONS
    return None


def check_model(model: nn.Module) -> None:
    if gone := _NORM_IN_THE_HEAD.difference(ModelRegistry.get_supported_archs()):
        raise RuntimeError(
            f"PoC must refuse {', '.join(sorted(gone))}, which this vLLM has renamed "
            f"or dropped; update {__name__}"
        )
    obstacles = [*map(_obstacle, model.modules()), *_obstacles_of_state(model)]
    for obstacle in filter(None, obstacles):
        raise ValueError(
            f"--enable-poc does not work with {type(model).__name__}: {obstacle}"
        )
