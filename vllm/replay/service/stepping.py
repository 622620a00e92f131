"""The replays that cannot run in one pass, and so go token by token."""

from functools import cache
from importlib.metadata import entry_points

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams


@cache
def _has_processor_plugins() -> bool:
    return bool(entry_points(group="vllm.logits_processors"))


def _adapts_the_head(config: VllmConfig) -> bool:
    try:
        if config.lora_config is not None:
            config.lora_config.validate_prompt_logprobs(
                SamplingParams(prompt_logprobs=0)
            )
    except VLLMValidationError:
        return True
    return False


def obstacle(config: VllmConfig, params: SamplingParams) -> str | None:
    """What keeps this replay from running in one pass, if anything does."""
    model, cache_config = config.model_config, config.cache_config
    scheduler = config.scheduler_config
    found = {
        # Upstream gives none to a request that arrives with output tokens.
        "prompt_logprobs": params.prompt_logprobs is not None,
        "kv_transfer_params": (params.extra_args or {}).get("kv_transfer_params"),
        # The masks of a whole answer would have to be in memory at once.
        "a grammar without chunked prefill": params.structured_outputs is not None
        and not scheduler.enable_chunked_prefill,
        # With these, a prefill does not give the right logits at every position.
        "--kv-sharing-fast-prefill": cache_config.kv_sharing_fast_prefill,
        "--swa-bounded-replay": cache_config.swa_bounded_replay
        and model.architecture.startswith("DeepseekV41"),
        "LoRA on lm_head": _adapts_the_head(config),
        # These expect to see each token as it is sampled.
        "custom logits processors": model.logits_processors or _has_processor_plugins(),
        "--scheduler-cls": not str(scheduler.scheduler_cls or "vllm.").startswith(
            "vllm."
        ),
        "--return-sampling-mask": model.return_sampling_mask,
        "returning routed experts": config.aux_output_config.enabled,
    }
    return next((name for name, is_present in found.items() if is_present), None)
