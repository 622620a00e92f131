"""What a check finds, and how that leaves its case's process."""

import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Literal

import msgspec

Status = Literal["passed", "failed", "ran", "skipped"]
"""On the null GPU a check that reaches its end has only `ran`, as no number counts."""


class Skip(Exception):
    """A check cannot run on this machine."""


class Figure(msgspec.Struct):
    """A measurement over several rounds. Missing its target fails nothing."""

    title: str
    median: float
    low: float
    high: float
    unit: str
    target: str = ""

    @classmethod
    def of(
        cls, title: str, values: list[float], unit: str, target: str = ""
    ) -> "Figure":
        return cls(title, median(values), min(values), max(values), unit, target)


Finding = tuple[str, bool]
"""A statement about computed numbers, and whether they are right.

What must hold on the null GPU too, such as a reply's length, is asserted instead.
"""
Check = Iterator[Finding | Figure]


def at_most(title: str, values: Iterable[float], limit: float) -> Finding:
    """A NaN among the values fails."""
    worst = max(values, key=lambda value: (value != value, value))
    return f"{title}: {worst:.2g}, limit {limit:.2g}", bool(worst <= limit)


class Result(msgspec.Struct):
    name: str
    # Until the check ends, so that a crash or a hang leaves the truth behind.
    status: Status = "failed"
    note: str = "it never ended"
    seconds: float = 0.0
    findings: list[Finding] = []
    figures: list[Figure] = []


def read(path: Path) -> list[Result]:
    if not path.exists():
        return []
    return msgspec.json.decode(path.read_bytes(), type=list[Result])


class Recorder:
    """Runs a case's checks. One that fails does not stop the next."""

    def __init__(self, path: Path, has_numbers: bool = True) -> None:
        self._path = path
        self._has_numbers = has_numbers
        self.results: list[Result] = []

    def _save(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(self.results))
        partial.replace(self._path)

    def run(self, name: str, check: Iterable[Finding | Figure]) -> bool:
        """Whether the check reached its end."""
        result, began, ended = Result(name), time.monotonic(), False
        self.results.append(result)
        self._save()
        print(f"==> {name}", flush=True)
        try:
            for item in check:
                print(f"    {item}", flush=True)
                if not self._has_numbers:
                    continue
                if isinstance(item, Figure):
                    result.figures.append(item)
                else:
                    result.findings.append((item[0], bool(item[1])))
                self._save()
        except Skip as reason:
            result.status, result.note = "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            last = str(error).strip().rpartition("\n")[2]
            result.note = f"{type(error).__name__}: {last:.300}"
        else:
            result.note, ended = "", True
            result.status = "passed" if self._has_numbers else "ran"
        if not all(right for _, right in result.findings):
            result.status = "failed"
        result.seconds = time.monotonic() - began
        self._save()
        return ended
