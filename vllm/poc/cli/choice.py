"""Which binomial test fits a model and its dtype.

A float32 host is held to a distance of 0.02, and one of the network's to as much as
0.75. Where the right test is not known, it lies between a strict one and a lenient one,
and a verdict needs both to agree. Nothing that a file states loosens the strict one.
"""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from vllm.fork.commands.report import CommandError, tell
from vllm.gonka.models import (
    FRAUD_THRESHOLD,
    LOWEST_PREFILL_THRESHOLD,
    MODELS,
    P_MISMATCH,
    key_in,
)
from vllm.poc.cli.recording import Dtype, Recording
from vllm.poc.validation import StatTest


@dataclass(frozen=True)
class Choice:
    strict: StatTest
    lenient: StatTest
    basis: str
    """Whose test it is, or else why that is not known."""

    @property
    def is_known(self) -> bool:
        return self.strict == self.lenient

    def with_figures(self, figures: dict[str, float], source: str) -> Self:
        if not figures:
            return self
        strict, lenient = (replace(t, **figures) for t in (self.strict, self.lenient))
        basis = f"{self.basis}; {', '.join(figures)} from {source}"
        if {"dist_threshold", "p_mismatch"} <= figures.keys():
            basis = f"from {source}"
        return type(self)(strict, lenient, basis)

    def describe(self, test: StatTest) -> str:
        if self.is_known:
            return self.basis
        end = "strictest" if test == self.strict else "most lenient"
        return f"the {end} that could apply, since {self.basis}"


def flagged(args: Namespace) -> dict[str, float]:
    given = {field.name: getattr(args, field.name, None) for field in fields(StatTest)}
    return {name: value for name, value in given.items() if value is not None}


def network_of(args: Namespace, names: Iterable[str | None]) -> str | None:
    """The key of the network's model that `--network` or these names of it give."""
    found = {key: name for name in names if (key := key_in(name))}
    if args.network and (others := [v for k, v in found.items() if k != args.network]):
        raise CommandError(
            f"--network {args.network} is for {MODELS[args.network].name}, but the "
            f"model is {others[0]!r}, which needs --network {key_in(others[0])}"
        )
    if len(found) > 1:
        both = " and as ".join(map(repr, found.values()))
        raise CommandError(f"the model is named as {both}, which are different models")
    return args.network or next(iter(found), None)


def _networks_test(threshold: float) -> StatTest:
    return StatTest(threshold, P_MISMATCH, FRAUD_THRESHOLD)


def _by_dtype(decode: bool, ours: Dtype | None, theirs: Dtype | None) -> Choice:
    if ours == theirs == "float32":
        return Choice(StatTest(), StatTest(), "that for float32, which both sides use")
    if ours is None:
        cause = "the validator's dtype is unknown"
    elif ours != "float32":
        cause = f"its dtype is {ours}"
    else:
        cause = f"the prover's dtype is {theirs or 'unknown'}"
    thresholds = [model.threshold(decode) for model in MODELS.values()]
    lowest = _networks_test(min(thresholds) if decode else LOWEST_PREFILL_THRESHOLD)
    highest = _networks_test(max(thresholds))
    strict = StatTest() if ours in (None, "float32") else lowest
    return Choice(
        strict, highest, f"the model is not known as the network's and {cause}"
    )


def choose(
    args: Namespace,
    decode: bool,
    models: Sequence[str | None],
    ours: Dtype | None,
    theirs: Dtype | None,
) -> Choice:
    """Flags come first, then the model, then the dtype.

    `models` are the validator's names for its model, and `ours` is its dtype.
    """
    if key := network_of(args, models):
        test = _networks_test(MODELS[key].threshold(decode))
        choice = Choice(test, test, f"the network's for {MODELS[key].name}")
    else:
        choice = _by_dtype(decode, ours, theirs)
    return choice.with_figures(flagged(args), "the flags")


def against_reference(
    args: Namespace, file: Recording, models: Sequence[str | None], ours: Dtype | None
) -> Choice:
    """The network's files store looser thresholds than it applies, so a file's own
    counts only if it is lower."""
    names = [*models, file.stated_model]
    choice = choose(args, file.challenge.decode, names, ours, file.dtype)
    if file.dist_threshold is None or args.network or "dist_threshold" in flagged(args):
        return choice
    if file.dist_threshold < choice.strict.dist_threshold:
        figures = {"dist_threshold": file.dist_threshold}
        return choice.with_figures(figures, "the reference")
    if file.dist_threshold > choice.strict.dist_threshold:
        tell(
            "note",
            f"{file.name} states the looser threshold {file.dist_threshold:g}, which "
            "only --dist-threshold applies",
        )
    return choice
