"""Adjust the engine's configuration for PoC, or name the setting that rules it out."""

from dataclasses import replace

from vllm.config import CompilationMode, VllmConfig
from vllm.config.poc import PocConfig

_CPU_STEP_TOKENS = 512


def _obstacles(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    transfer = config.kv_transfer_config
    found = {
        "models that do not generate text": model.runner_type != "generate",
        "encoder-decoder models": model.is_encoder_decoder,
        "diffusion models": config.diffusion_config is not None,
        "encoder-only instances": config.is_mm_encoder_only,
        "another scheduler class": config.scheduler_config.scheduler_cls is not None,
        # A connector would store a nonce's KV under its placeholder tokens.
        "KV connectors or KV offloading": transfer is not None
        and transfer.kv_connector,
        "returning routed experts": config.aux_output_config.enabled,
        # Rescaling recompiles chat's graph, and would leave PoC's stale.
        "elastic expert parallelism": parallel.enable_elastic_ep,
        # Beam's layers pass on a normalised state, except at the end of a pipeline
        # stage, so the vectors would depend on how the model is split.
        "Beam models under pipeline parallelism": (
            "BeamForCausalLM" in model.architectures
            and parallel.pipeline_parallel_size > 1
        ),
        # These three would run a PoC step on chat's compiled graph or split its rows.
        "dual-batch overlap or micro-batching": parallel.use_ubatching,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "compilation mode STOCK_TORCH_COMPILE": (
            config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE
        ),
    }
    return [name for name, present in found.items() if present]


def enable(config: VllmConfig, poc: PocConfig) -> None:
    """Turn PoC on in a configuration that is otherwise final."""
    if obstacles := _obstacles(config):
        raise ValueError(f"--enable-poc does not work with: {', '.join(obstacles)}")
    model, scheduler = config.model_config, config.scheduler_config
    if (poc.seq_len or 0) >= model.max_model_len:
        raise ValueError(
            f"--poc-seq-len must be below the context length, {model.max_model_len}"
        )
    if (poc.k_dim or 0) > model.get_hidden_size():
        raise ValueError(
            f"--poc-k-dim exceeds the hidden size, {model.get_hidden_size()}"
        )

    default = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    if config.device_config.device_type == "cpu":
        default = min(default, _CPU_STEP_TOKENS)
    step_tokens = min(poc.step_tokens or default, scheduler.max_num_batched_tokens)
    config.poc_config = replace(poc, step_tokens=step_tokens)
    name = "AsyncPocScheduler" if scheduler.async_scheduling else "PocScheduler"
    scheduler.scheduler_cls = f"vllm.poc.engine.scheduler.{name}"
