"""The network's models, each with the figures by which its hosts are judged.

The network's governance can change these figures.
"""

from dataclasses import dataclass

SAMPLE_SIZE = 200
"""The nonces that a validator checks of each prover."""
P_MISMATCH = 0.1
FRAUD_THRESHOLD = 0.01
LOWEST_PREFILL_THRESHOLD = 0.2
"""The strictest that the network has used, for a model that it has retired."""


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    prefill_threshold: float
    """The distance beyond which a vector mismatches."""
    decode_threshold: float
    """The margin beyond which a trajectory mismatches."""
    similarity: float
    """What the replay of an answer must exceed."""
    judges_positions: bool
    """Whether a replay must also keep the ceiling and the support rule."""

    def threshold(self, decode: bool) -> float:
        return self.decode_threshold if decode else self.prefill_threshold


MODELS = {
    "minimax": Model(
        "MiniMax-M2.7", "MiniMaxM2ForCausalLM", 0.75, 0.0395, 0.922, False
    ),
    "deepseek": Model(
        "DeepSeek-V4-Flash", "DeepseekV4ForCausalLM", 0.41, 0.027, 0.90, True
    ),
    "glm": Model(
        "GLM-5.3-Flash", "Glm5NextForConditionalGeneration", 0.44, 0.017, 0.951, True
    ),
}


def key_of(architecture: str) -> str | None:
    """The key in `MODELS` of the model whose class has this name."""
    return next((k for k, m in MODELS.items() if m.architecture == architecture), None)


def model_of(architecture: str) -> Model | None:
    return MODELS.get(key_of(architecture) or "")
