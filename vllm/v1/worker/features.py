"""Join the features to the workers, and to the samplers of both model runners."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class ForkWorker:
    """What the API server may call on every worker, which inherits from this."""

    def poc_rpc(self: Any, method: str) -> Any:
        return getattr(self.model_runner.poc, method)()

    def perturb_rpc(self, method: str, *args: Any) -> Any:
        from vllm.perturb.weights.loader import serve_rpc

        return serve_rpc(self, method, *args)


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


def profile_replays(runner: Any) -> None:
    if runner.vllm_config.features.enable_replay:
        from vllm.replay.engine.worker import profile

        profile(runner)


def score_replays(
    runner: Any, hidden_states: Any, batch: Any, masks: Any, output: Any
) -> None:
    """Add to the sampler's `output` the scores of the replays that `masks` brings."""
    if masks is not None and masks.replays:
        from vllm.replay.engine.worker import score

        output.results = score(runner, hidden_states, batch, masks.replays)
