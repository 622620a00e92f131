"""The Gonka network's models, and the test that it applies to each.

The network's governance can change these figures, so a flag overrides each of them.
"""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields

from vllm.fork.commands.report import tell
from vllm.gonka.models import FRAUD_THRESHOLD as FRAUD_THRESHOLD
from vllm.gonka.models import LOWEST_PREFILL_THRESHOLD
from vllm.gonka.models import MODELS as MODELS
from vllm.gonka.models import P_MISMATCH as P_MISMATCH
from vllm.gonka.models import SAMPLE_SIZE as SAMPLE_SIZE
from vllm.poc.validation import StatTest


def test(key: str, decode: bool) -> StatTest:
    return StatTest(MODELS[key].threshold(decode), P_MISMATCH, FRAUD_THRESHOLD)


def extremes(decode: bool) -> tuple[StatTest, StatTest]:
    """The network's strictest test, and its most lenient."""
    thresholds = [model.threshold(decode) for model in MODELS.values()]
    lowest = min(thresholds) if decode else LOWEST_PREFILL_THRESHOLD
    return (
        StatTest(lowest, P_MISMATCH, FRAUD_THRESHOLD),
        StatTest(max(thresholds), P_MISMATCH, FRAUD_THRESHOLD),
    )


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
