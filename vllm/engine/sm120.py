"""What upstream asks of `vllm.sm120` as it picks kernels. That loads only if on."""

from typing import Any

from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none


def linear_kernels(quantization: str, layer: Any) -> list[Any]:
    """The kernels to try before upstream's for a linear layer."""
    engine = get_current_vllm_config_or_none()
    if engine is None or not engine.features.enable_sm120_fp8:
        return []
    from vllm.sm120 import selection

    return selection.linear_kernels(engine, quantization, layer)


def experts(oracle: Any) -> type[Any] | None:
    """Our experts, if they suit the layer that `oracle` is choosing for."""
    engine = get_current_vllm_config()
    if not engine.features.enable_sm120_fp8:
        return None
    from vllm.sm120 import selection

    return selection.experts(engine, oracle)
