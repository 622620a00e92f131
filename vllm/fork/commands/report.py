"""What a command prints, and how it ends.

Only its report goes to stdout. Progress, notes and errors go to stderr.
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tqdm import tqdm

Table = list[tuple[str, str]]


class Exit(IntEnum):
    PASS = 0
    ERROR = 1
    """Any error. A crash gives this too, so no verdict may."""
    FAIL = 2


class CommandError(Exception):
    """Ends a command with a message, and no verdict."""

    def __init__(self, message: str, more_lines: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.more_lines = more_lines


@dataclass(frozen=True)
class Report:
    fields: dict[str, Any]
    """What `--json` prints."""
    rows: Table
    """What is printed otherwise, as titles and texts. All titles may be empty."""
    exit: Exit = Exit.PASS

    def show(self, as_json: bool) -> Exit:
        if as_json:
            print(json.dumps(self.fields, allow_nan=False))
            return self.exit
        width = max(len(title) for title, _ in self.rows)
        for title, text in self.rows:
            print(printable(f"{title:<{width}}  {text}" if width else text))
        return self.exit


def printable(text: str) -> str:
    """Escape control characters, so that outside text cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(kind: str, text: str) -> None:
    tqdm.write(f"{kind}: {printable(text)}", file=sys.stderr)


def progress(title: str, total: float | None, **options: Any) -> tqdm:
    """A bar on stderr, if that is a terminal."""
    options = {"unit": " nonces", "leave": False, "disable": None} | options
    return tqdm(desc=title, total=total, dynamic_ncols=True, **options)


def exit_status(command: Callable[[], int]) -> int:
    """Run `command`, and turn the ways in which it may fail into a message."""
    try:
        return command()
    except SystemExit as stop:  # argparse exits with 2, which would read as a verdict.
        return Exit.ERROR if stop.code else Exit.PASS
    except CommandError as error:
        tell("error", str(error))
        for line in error.more_lines:
            tqdm.write(printable(line), file=sys.stderr)
    except KeyboardInterrupt:
        tell("error", "interrupted")
    return Exit.ERROR
