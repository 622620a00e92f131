"""The Gonka network's models, and the test that it applies to each.

The network's governance can change these figures, so a flag overrides each of them.
"""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, fields

from vllm.poc.cli.report import tell
from vllm.poc.validation import StatTest

SAMPLE_SIZE = 200
P_MISMATCH = 0.1
FRAUD_THRESHOLD = 0.05


@dataclass(frozen=True)
class Model:
    name: str
    prefill_threshold: float
    decode_threshold: float

    def test(self, decode: bool) -> StatTest:
        threshold = self.decode_threshold if decode else self.prefill_threshold
        return StatTest(threshold, P_MISMATCH, FRAUD_THRESHOLD)


MODELS = {
    "minimax": Model("MiniMax-M2.7", 0.75, 0.05),
    "deepseek": Model("DeepSeek-V4-Flash", 0.41, 0.05),
    "glm": Model("GLM-5.3-Flash", 0.44, 0.025),
}


def recognise(model: str | None) -> str | None:
    """The `--network` of a repository's name, or of a path that holds that name."""
    text = (model or "").lower()
    return next((k for k, known in MODELS.items() if known.name.lower() in text), None)


def advise(args: Namespace, models: Iterable[str | None]) -> None:
    """Suggest `--network` if a known model would be judged by another test."""
    names = [field.name for field in fields(StatTest) if field.name in args]
    chosen = getattr(args, "network", None)
    if chosen is None and all(getattr(args, n) is not None for n in names):
        return
    for key in dict.fromkeys(map(recognise, models)):
        if key is not None and key != chosen:
            tell(
                "note",
                f"the model is {MODELS[key].name}, and --network {key} applies the "
                "network's test for it",
            )
