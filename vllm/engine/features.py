"""Join the features to `EngineArgs`, which inherits from `ForkArgs`.

The switches are its fields, so `LLM(model, strict_seeds=True)` works.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.config.features import Features
from vllm.config.perturb import PerturbConfig, with_members
from vllm.config.poc import PocConfig
from vllm.gonka import profile

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig


@dataclass(kw_only=True)
class ForkArgs(Features):
    poc_config: PocConfig | None = None
    perturb_config: PerturbConfig | None = None

    def fork_config(self) -> dict[str, Any]:
        """The fields of `ForkConfig` that `VllmConfig` is made with."""
        return {"features": self.only_features(), "perturb_config": self.perturb_config}

    def with_members(
        self, adapters: "LoRAConfig | None", model: "ModelConfig"
    ) -> "LoRAConfig | None":
        is_voting = self.poc_config is not None or self.enable_replay
        has_members = self.perturb_config is not None and self.perturb_config.members
        if is_voting and has_members and model.is_moe:
            raise ValueError(
                "On a model with experts, --perturb-members does not work with "
                "--enable-poc or --enable-replay: members need other kernels for the "
                "experts, whose rounding would change proofs and votes"
            )
        return with_members(self.perturb_config, adapters)

    def fit_sizes(self: Any, *context: Any) -> None:
        """Called before upstream fills in its own default sizes."""
        if self.poc_config is not None and profile.is_on():
            from vllm.gonka import sizes

            sizes.fit(self, *context)

    def with_poc(self, config: "VllmConfig") -> "VllmConfig":
        """PoC is fitted to a configuration that is otherwise final."""
        if self.poc_config is not None:
            from vllm.poc.engine import startup

            startup.enable(config, self.poc_config)
            profile.choose_kernels(config)
        return config
