"""What upstream's engine asks of `vllm.replay`, which loads only if it is on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


def configure(config: "VllmConfig") -> None:
    if config.model_config is not None and config.features.enable_replay:
        from vllm.replay.engine import startup

        startup.enable(config.model_config)


def scheduler_class(plain: type, config: "VllmConfig") -> type:
    if not config.features.enable_replay:
        return plain
    from vllm.replay.engine.scheduler import with_replays

    return with_replays(plain)


def drop_grammar(request: "Request") -> bool:
    """Its grammar has rejected a token. True for a replay, which goes on without."""
    if request.chat_plan.replay is None:
        return False
    request.structured_output_request = None
    return True
