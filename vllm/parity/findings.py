"""What a run has found, and its report."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm.fork.commands.report import Exit, Report
from vllm.parity.client import Engine
from vllm.parity.compare import Comparison, Side, Summary
from vllm.parity.prompts import Prompt

_COLUMNS = "{:>3}  {:<26}  {:>9}  {:<12}  {:>6}  {:>5}  {:>7}"
_PROMPT_WIDTH = 26


@dataclass
class Findings:
    model: str
    reference_version: str
    fork_version: str
    prompts: Sequence[Prompt]
    allow_near_ties: bool
    warnings: list[str] = field(default_factory=list)
    states: dict[str, list[Comparison]] = field(default_factory=dict)

    @classmethod
    def between(
        cls, args: Namespace, prompts: Sequence[Prompt], reference: Engine, fork: Engine
    ) -> "Findings":
        versions = reference.version, fork.version
        findings = cls(args.model, *versions, prompts, args.allow_near_ties)
        for name, theirs, ours in (
            ("vLLM release", *(version.partition("+")[0] for version in versions)),
            ("device", *("CPU" if "cpu" in v else "GPU" for v in versions)),
            ("max_model_len", reference.max_model_len, fork.max_model_len),
        ):
            if theirs != ours:
                findings.warnings.append(
                    f"the reference's {name} is {theirs}, and the fork's is {ours}"
                )
        return findings

    @property
    def _comparisons(self) -> list[Comparison]:
        return [row for rows in self.states.values() for row in rows]

    @property
    def passed(self) -> bool:
        return all(
            row.exact or (self.allow_near_ties and row.outcome == "near-tie")
            for row in self._comparisons
        )

    def report(self) -> Report:
        rows = [("", line) for line in self._lines()]
        return Report(self._fields(), rows, Exit.PASS if self.passed else Exit.FAIL)

    def _fields(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "model": self.model,
            "reference_version": self.reference_version,
            "fork_version": self.fork_version,
            "warnings": self.warnings,
            "summary": asdict(Summary.of(self._comparisons)),
            "states": {
                state: {
                    "summary": asdict(Summary.of(rows)),
                    "prompts": [
                        {"prompt": prompt} | asdict(row)
                        for prompt, row in zip(self.prompts, rows, strict=True)
                    ],
                }
                for state, rows in self.states.items()
            },
        }

    def _lines(self) -> Iterator[str]:
        yield f"{self.model}: {self.fork_version} against {self.reference_version}"
        for state, rows in self.states.items():
            yield ""
            yield f"{state}: {_summary(rows)}"
            yield _COLUMNS.format(
                "#", "prompt", "ref/fork", "outcome", "prefix", "split", "drift"
            )
            for index, row in enumerate(rows):
                yield from _row(index + 1, self.prompts[index], row)
        yield ""
        yield from (f"warning: {warning}" for warning in self.warnings)
        yield f"{'PASS' if self.passed else 'FAIL'}: {_summary(self._comparisons)}"


def _summary(rows: list[Comparison]) -> str:
    summary = Summary.of(rows)
    return (
        f"{sum(row.exact for row in rows)} of {len(rows)} exact "
        f"({summary.exact_fraction:.1%}), agreement prefix min "
        f"{summary.min_agreement_prefix}, mean {summary.mean_agreement_prefix:.1f}"
    )


def _row(number: int, prompt: Prompt, row: Comparison) -> Iterator[str]:
    # Wide characters would shift the columns.
    text = str(prompt)[: _PROMPT_WIDTH + 1].encode("unicode_escape").decode()
    yield _COLUMNS.format(
        number,
        text if len(text) <= _PROMPT_WIDTH else text[: _PROMPT_WIDTH - 3] + "...",
        f"{row.reference_length}/{row.fork_length}",
        row.outcome,
        row.agreement_prefix,
        "-" if row.exact else row.first_divergence,
        f"{row.logprob_drift:.2g}",
    )
    for name, side in (("reference", row.reference), ("fork", row.fork)):
        if side is not None:
            num_shared = row.agreement_prefix - (row.window_start or 0)
            yield f"     {name:<9}  {_split(side, num_shared)}"


def _split(side: Side, num_shared: int) -> str:
    ids = [str(token) for token in side.ids_around_split]
    text = " ".join([*ids[:num_shared], "|", *ids[num_shared:]])
    if side.logprob_gap is None:
        return text
    return f"{text}  gap {'>= ' * side.gap_is_lower_bound}{side.logprob_gap:.3g}"
