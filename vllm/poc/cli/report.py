"""What a command prints, and how it ends."""

import json
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from vllm.fork.commands import CommandError, printable, progress, tell

__all__ = [
    "Check",
    "CommandError",
    "Exit",
    "Report",
    "Rows",
    "printable",
    "progress",
    "tell",
]

Rows = list[tuple[str, str]]


class Exit(IntEnum):
    PASS = 0
    ERROR = 1
    FRAUD = 2


@dataclass(frozen=True)
class Check:
    passed: bool
    evidence: str


@dataclass(frozen=True)
class Report:
    fields: dict[str, Any]
    """What `--json` prints."""
    rows: Rows
    """What is printed otherwise, as titles and texts."""
    exit: Exit = Exit.PASS

    def show(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(self.fields, allow_nan=False))
            return
        width = max(len(title) for title, _ in self.rows)
        for title, text in self.rows:
            print(printable(f"{title:<{width}}  {text}"))
