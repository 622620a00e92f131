"""Join the features to the samplers of both model runners."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def equip(sampler: Any, config: "VllmConfig") -> None:
    """Give it `modes` and `noise`. Each is None unless its flag is on."""
    sampler.modes = sampler.noise = None
    if config.features.enable_replay:
        from vllm.replay.engine.modes import LogprobsModes

        num_slots = sampler.req_states.max_num_reqs
        sampler.modes = LogprobsModes(config.model_config, num_slots)
    if config.features.uses_noise:
        from vllm.replay.engine.noise import NetworkNoise

        sampler.noise = NetworkNoise(config, sampler)


def score_replays(
    runner: Any, hidden_states: Any, batch: Any, masks: Any, output: Any
) -> None:
    """Add to the sampler's `output` the scores of the replays that `masks` brings."""
    if masks is not None and masks.replays:
        from vllm.replay.engine.worker import score

        output.results = score(runner, hidden_states, batch, masks.replays)
