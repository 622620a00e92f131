"""One report, as `report.md` and `report.json`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from benchmarks.gpu.runner import Outcome
from tests.gpu.cases import Machine
from tests.gpu.plugin import Result


def _table(head: tuple[str, ...], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield ""
    for row in (head, ["---"] * len(head), *rows):
        yield f"| {' | '.join(map(_cell, row))} |"


def _cell(text: str) -> str:
    """An error's message must not break the table, or be read as HTML."""
    return " ".join(text.split()).replace("|", r"\|").replace("<", r"\<")


def _details(check: Result, only_wrong: bool = False) -> str:
    texts = [
        text if right else f"WRONG: {text}"
        for text, right in check.findings
        if not (right and only_wrong)
    ]
    return "; ".join(filter(None, [*texts, check.note]))


def summary(case: Outcome) -> str:
    counts = Counter(check.status for check in case.checks)
    texts = [f"{count} {status}" for status, count in counts.items()]
    return "; ".join(filter(None, [", ".join(texts), case.error]))


def failures(case: Outcome) -> list[str]:
    failed = (check for check in case.checks if check.status == "failed")
    return [f"{check.name}: {_details(check, only_wrong=True)}" for check in failed]


class Report(msgspec.Struct):
    machine: Machine
    date: str
    unfinished: list[str]
    """The cases that have not ended. Any that are left were interrupted."""
    cases: list[Outcome] = []
    passed: bool = False

    def add(self, case: Outcome) -> None:
        self.unfinished.remove(case.name)
        self.cases.append(case)
        self.passed = not (self.unfinished or any(c.failed for c in self.cases))

    @property
    def verdict(self) -> str:
        if failed := [case.name for case in self.cases if case.failed]:
            return f"FAILED: {', '.join(failed)}."
        if self.unfinished:
            return f"UNFINISHED: {', '.join(self.unfinished)}."
        if self.machine.is_null:
            return (
                "REHEARSED on the null GPU: every check ran to its end, "
                "and no number was checked."
            )
        return "PASSED." if self.machine.has_gpu else "PASSED on a CPU, with no GPU."

    def _markdown(self) -> Iterator[str]:
        machine = self.machine
        yield from ("# GPU check", "", f"**{self.verdict}**")
        facts = {"Date": self.date, "Card": machine.card}
        if machine.has_gpu:
            facts["Compute capability"] = ".".join(map(str, machine.capability))
            facts["Memory"] = f"{machine.memory_gib:.0f} GiB"
            facts["Driver"] = machine.driver
        facts |= {"Cores": str(machine.num_cores), **machine.versions}
        yield from _table(("Machine", ""), facts.items())
        cases = sorted(self.cases, key=lambda case: (not case.failed, case.name))
        yield from _table(
            ("Case", "Checks", "Seconds", "CPU seconds"),
            (
                (c.name, summary(c), f"{c.seconds:.0f}", f"{c.cpu_seconds:.0f}")
                for c in cases
            ),
        )
        for case in cases:
            yield from ("", f"## {case.name}")
            yield from _table(
                ("Check", "Status", "Seconds", "Details"),
                (
                    (c.name, c.status, f"{c.seconds:.0f}", _details(c))
                    for c in case.checks
                ),
            )
            if figures := [f for check in case.checks for f in check.figures]:
                yield from _table(
                    ("Figure", "Median", "Range", "Target"),
                    (
                        (
                            f.title,
                            f"{f.median:.4g} {f.unit}",
                            f"{f.low:.4g} to {f.high:.4g}",
                            f.target,
                        )
                        for f in figures
                    ),
                )

    def write(self, folder: Path) -> None:
        text = "".join(f"{line}\n" for line in self._markdown())
        (folder / "report.md").write_text(text, encoding="utf-8")
        (folder / "report.json").write_bytes(
            msgspec.json.format(msgspec.json.encode(self))
        )
