"""What a model runner calls for PoC. `vllm.poc` loads only if PoC is enabled."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class NoPoc:
    """A runner's `poc` until its model has loaded, and for good if PoC is off."""

    active = False

    def begin_step(self, step: "SchedulerOutput") -> bool:
        assert step.poc is None, "every node needs --enable-poc"
        return False

    def profile(self) -> None:
        pass

    def capture(self) -> None:
        pass


def poc_for(runner: Any) -> Any:
    if runner.vllm_config.poc_config is None:
        return NoPoc()
    from vllm.poc.engine.worker import PocWorker

    return PocWorker(runner)
