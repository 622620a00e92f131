"""Fit the engine's configuration to replay, or say why it cannot serve it."""

from typing import TYPE_CHECKING

from vllm import envs

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def enable(model_config: "ModelConfig") -> None:
    conflict = None
    if model_config.logprobs_mode.endswith("_logits"):
        # The sampler chooses between logits and logprobs for a whole batch.
        conflict = f"--logprobs-mode {model_config.logprobs_mode}"
    elif model_config.is_diffusion:
        conflict = "a diffusion model"
    elif envs.VLLM_USE_RUST_FRONTEND:
        conflict = "the Rust front end"
    if conflict:
        raise ValueError(
            f"Inference replay does not work with {conflict}; "
            "--no-enable-replay turns it off"
        )
    model_config.enable_trace_replay = True
