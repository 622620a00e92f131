"""A check that passes, fails or cannot decide, and the report of several."""

from dataclasses import dataclass
from typing import Any

from vllm.fork.commands.report import Exit, Report, Table

_WORDS = {True: "ok", False: "FAILED", None: "no verdict"}
_EXITS = {True: Exit.PASS, False: Exit.FAIL, None: Exit.ERROR}


@dataclass(frozen=True)
class Check:
    passed: bool | None
    """None is no verdict."""
    evidence: str


def all_pass(found: list[bool | None]) -> bool | None:
    if False in found:
        return False
    return None if None in found else True


def rows_of(checks: dict[str, Check]) -> Table:
    return [
        (name.replace("_", " "), f"{_WORDS[check.passed]}: {check.evidence}")
        for name, check in checks.items()
    ]


def concluded(fields: dict[str, Any], rows: Table, found: list[bool | None]) -> Report:
    passed = all_pass(found)
    result = "result", "passed" if passed else _WORDS[passed]
    return Report(fields | {"passed": passed}, [*rows, result], _EXITS[passed])
