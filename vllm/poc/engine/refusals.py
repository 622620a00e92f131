"""Models that would run, but whose results could be wrong."""

from torch import nn

# Their `forward` stops short of the final norm, which their LM head applies.
_NORM_IN_THE_HEAD = frozenset(
    f"{name}ForCausalLM" for name in ("KimiLinear", "MiMo", "Step3p5", "Step5")
)


def _obstacle(module: nn.Module) -> str | None:
    if type(module).__name__ in _NORM_IN_THE_HEAD:
        return "it applies its final norm in the LM head"
    if getattr(module, "token_lookback_depth", 0):
        return (
            "it reads earlier tokens from the request, where a nonce has placeholders"
        )
    if getattr(module, "decoder_replay_layers", None) is not None:
        return "its last layers skip positions, unless --no-swa-bounded-replay is given"
    return None


def check_model(model: nn.Module) -> None:
    for obstacle in filter(None, map(_obstacle, model.modules())):
        raise ValueError(
            f"--enable-poc does not work with {type(model).__name__}: {obstacle}"
        )
