"""The fork's switches that the engine itself reads.

They are fields of `EngineArgs` too, so `LLM(model, strict_seeds=True)` works.
"""

from dataclasses import dataclass, fields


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
    enable_sm120_fp8: bool = False
    """Use this fork's FP8 kernels on SM120 and SM121 cards, if they agree with
    upstream's at start-up."""

    def only_features(self) -> "Features":
        return Features(**{f.name: getattr(self, f.name) for f in fields(Features)})
