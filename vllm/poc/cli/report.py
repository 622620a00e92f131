"""What a command prints, and how it ends."""

import json
import sys
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tqdm import tqdm

Rows = list[tuple[str, str]]


class Exit(IntEnum):
    PASS = 0
    ERROR = 1
    FRAUD = 2


class CommandError(Exception):
    """Ends a command with one line, and no verdict."""


def printable(text: str) -> str:
    """Files and servers supply text, which must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(kind: str, text: str) -> None:
    tqdm.write(f"{kind}: {printable(text)}", file=sys.stderr)


def progress(title: str, total: float | None, **options: Any) -> tqdm:
    """A bar on stderr, if that is a terminal."""
    options = {"unit": " nonces", "leave": False, "disable": None} | options
    return tqdm(desc=title, total=total, dynamic_ncols=True, **options)


@dataclass(frozen=True)
class Report:
    fields: dict[str, Any]
    """For `--json`."""
    rows: Rows
    """The same for people, as titles and texts."""
    exit: Exit = Exit.PASS

    def show(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(self.fields, allow_nan=False))
            return
        width = max(len(title) for title, _ in self.rows)
        for title, text in self.rows:
            print(printable(f"{title:<{width}}  {text}"))
