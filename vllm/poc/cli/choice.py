"""Which binomial test fits a model and its dtype.

A float32 host is held to a distance of 0.02, and one of the network's to as much as
0.75. Where the right test is not known, it lies between a strict one and a lenient one,
and a verdict needs both to agree. Nothing that a prover states loosens the strict one.
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from vllm.poc.cli import networks
from vllm.poc.cli.recording import Dtype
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


def _by_dtype(decode: bool, ours: Dtype | None, theirs: Dtype | None) -> Choice:
    lowest, highest = networks.extremes(decode)
    if ours == theirs == "float32":
        return Choice(StatTest(), StatTest(), "that for float32, which both sides use")
    if ours is None:
        cause = "the validator's dtype is unknown"
    elif ours != "float32":
        cause = f"its dtype is {ours}"
    else:
        cause = f"the prover's dtype is {theirs or 'unknown'}"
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
    trusted: dict[str, float] | None = None,
) -> Choice:
    """Flags come first, then `--network`, a reference's figures, the model, the dtype.

    `models` are the validator's names for its model, and `ours` is its dtype.
    """
    if args.network:
        networks.advise(args, models)
    if key := args.network or next(filter(None, map(networks.recognise, models)), None):
        test = networks.test(key, decode)
        choice = Choice(test, test, f"the network's for {networks.MODELS[key].name}")
    else:
        choice = _by_dtype(decode, ours, theirs)
    if trusted and not args.network:
        choice = choice.with_figures(trusted, "the reference")
    return choice.with_figures(flagged(args), "the flags")
