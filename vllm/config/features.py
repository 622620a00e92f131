"""The fork's switches, and its part of `VllmConfig`, which inherits from it."""

from dataclasses import dataclass, field, fields
from typing import Literal

from vllm.config.perturb import PerturbConfig
from vllm.config.poc import PocConfig


@dataclass(kw_only=True)
class Features:
    """This fork's additions to the engine."""

    strict_seeds: bool = False
    """Refuse seeds outside [0, 2**32), for fleets that mix engines."""
    strict_schemas: bool = False
    """Refuse a JSON schema with a keyword that the grammar would not enforce."""
    enable_replay: bool = False
    """Serve inference replay on /v1/chat/completions, and give logprobs' tokens as
    decimal ids. VLLM_POC_PROFILE=gonka turns it on."""
    replay_mode: Literal["one-pass", "stepwise"] = "one-pass"
    """Run a replay as one prefill of prompt and answer, or token by token. The
    self-check chooses stepwise where one pass is not exact enough. Variable:
    POC_REPLAY_MODE."""
    sampling_noise: Literal["stock", "philox"] = "stock"
    """With "philox", a seeded request samples with the Gonka network's noise, so that
    an audit can check it. VLLM_POC_PROFILE=gonka chooses that. Variable:
    POC_SAMPLING_NOISE."""
    enable_sm120_fp8: bool = False
    """Use this fork's FP8 kernels on SM120 and SM121 cards, if they agree with
    upstream's at start-up."""
    self_check: Literal["on", "off"] = "on"
    """Hold the fast paths of PoC, replay and the sampler's noise against plain ones, at
    start-up and after each round, and step down where one is wrong. Variable:
    POC_SELF_CHECK."""

    @property
    def uses_noise(self) -> bool:
        """Whether the network's noise is drawn, to sample or to audit."""
        return self.enable_replay or self.sampling_noise == "philox"

    def only_features(self) -> "Features":
        return Features(**{f.name: getattr(self, f.name) for f in fields(Features)})


@dataclass(kw_only=True)
class ForkConfig:
    poc_config: PocConfig | None = None
    """Proof of Compute's settings, if it is enabled."""
    perturb_config: PerturbConfig | None = None
    """Weight perturbation's settings, if it is enabled."""
    features: Features = field(default_factory=Features)
    """The fork's other switches."""

    @property
    def has_members(self) -> bool:
        """If so, `lora_config` is theirs, and the engine's adapters are members."""
        return self.perturb_config is not None and self.perturb_config.members > 0
