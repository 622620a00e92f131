"""The network's models, each with the figures by which its hosts are judged.

The network's governance can change these figures.
"""

from collections.abc import Mapping
from dataclasses import dataclass

PREFILL_SEQ_LEN = 1024
DECODE_LEN = 256
"""The decode scheme's `seq_len`, and its `max_tokens` too."""
WINDOW_SECONDS = 185
"""For about this long, a round's artifacts are accepted and paid."""
SAMPLE_SIZE = 200
"""The nonces that a validator checks of each prover."""
P_MISMATCH = 0.1
FRAUD_THRESHOLD = 0.01
LOWEST_PREFILL_THRESHOLD = 0.2
"""The strictest that the network has used, for a model that it has retired."""


@dataclass(frozen=True, kw_only=True)
class ChatRules:
    """The figures by which a model's answers are judged."""

    similarity: float
    """What the replay of an answer must exceed."""
    judges_positions: bool
    """Whether a replay must also keep the ceiling and the support rule."""
    miss_rate: float
    """In an audit, the share of an honest answer's tokens that may miss."""
    gap_limit: float
    """In an audit, the widest gap of an honest token."""


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    architecture: str
    prefill_threshold: float
    """The distance beyond which a vector mismatches."""
    decode_threshold: float
    """The margin beyond which a trajectory mismatches."""
    chat: ChatRules
    sparse_attention: Mapping[int, tuple[str, ...]] | None = None
    """If its attention is sparse, the back ends among which a host can choose, by the
    major number of the GPU's compute capability."""

    def threshold(self, decode: bool) -> float:
        return self.decode_threshold if decode else self.prefill_threshold


MODELS = {
    "minimax": Model(
        name="MiniMax-M2.7",
        architecture="MiniMaxM2ForCausalLM",
        prefill_threshold=0.75,
        decode_threshold=0.0395,
        chat=ChatRules(
            similarity=0.922, judges_positions=False, miss_rate=0.06, gap_limit=5
        ),
    ),
    "deepseek": Model(
        name="DeepSeek-V4-Flash",
        architecture="DeepseekV4ForCausalLM",
        prefill_threshold=0.41,
        decode_threshold=0.027,
        chat=ChatRules(
            similarity=0.90, judges_positions=True, miss_rate=0.05, gap_limit=5
        ),
        sparse_attention={10: ("FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4")},
    ),
    "glm": Model(
        name="GLM-5.3-Flash",
        architecture="Glm5NextForConditionalGeneration",
        prefill_threshold=0.44,
        decode_threshold=0.017,
        chat=ChatRules(
            similarity=0.951, judges_positions=True, miss_rate=0.04, gap_limit=5.5
        ),
        sparse_attention={
            9: ("FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"),
            10: ("FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE"),
        },
    ),
}
OTHER_MODELS = ChatRules(
    similarity=0.90, judges_positions=False, miss_rate=0.06, gap_limit=5.5
)
"""The most lenient of each figure, for a model that the network does not run."""


def key_of(architecture: str) -> str | None:
    """The key in `MODELS` of the model whose class has this name."""
    return next((k for k, m in MODELS.items() if m.architecture == architecture), None)


def key_in(name: str | None) -> str | None:
    """The key in `MODELS` of the model whose repository a name or a path mentions."""
    text = (name or "").lower()
    return next((k for k, m in MODELS.items() if m.name.lower() in text), None)


def model_of(architecture: str) -> Model | None:
    return MODELS.get(key_of(architecture) or "")


def chat_rules(key: str | None) -> ChatRules:
    return MODELS[key].chat if key else OTHER_MODELS
