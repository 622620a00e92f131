"""What the fork's subcommands share: their errors, arguments and text files.

Only a command's report goes to stdout. Progress, notes and errors go to stderr.
"""

import json
import signal
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm
from yarl import URL

MAX_INT = 2**31 - 1
ERROR = 1
"""The exit status of any error. A crash gives it too, so a verdict takes 2."""


class CommandError(Exception):
    """Ends a command with a message, and no verdict."""

    def lines(self) -> list[str]:
        return [str(self)]


def printable(text: str) -> str:
    """Escape control characters, so that outside text cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(kind: str, text: str) -> None:
    tqdm.write(f"{kind}: {printable(text)}", file=sys.stderr)


def progress(title: str, total: float | None, **options: Any) -> tqdm:
    """A bar on stderr, if that is a terminal."""
    options = {"unit": " nonces", "leave": False, "disable": None} | options
    return tqdm(desc=title, total=total, dynamic_ncols=True, **options)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to end. Under nohup, SIGHUP must stay ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat each of those signals as Ctrl-C, so that the command cleans up."""
    before = {n: signal.signal(n, signal.default_int_handler) for n in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(command: Callable[[], int]) -> int:
    """The exit status of `command`."""
    try:
        return command()
    except SystemExit as stop:  # argparse exits with 2, which would read as a verdict.
        return ERROR if stop.code else 0
    except CommandError as error:
        first, *rest = error.lines()
        tell("error", first)
        for line in rest:
            tqdm.write(printable(line), file=sys.stderr)
    except KeyboardInterrupt:
        tell("error", "interrupted")
    return ERROR


def decode(raw: bytes, name: str, fail: type[CommandError] = CommandError) -> str:
    """Text as editors and shells save it: UTF-8, -16 or -32, with or without a BOM."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise fail(f"{name}, line {line}: not Unicode; save it as UTF-8") from None


def read_text(
    path: Path, max_bytes: int | None = None, fail: type[CommandError] = CommandError
) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise fail(f"cannot read {path}: {error.strerror}") from None
    if max_bytes is not None and len(raw) > max_bytes:
        raise fail(f"{path} is larger than {max_bytes >> 20} MiB")
    return decode(raw, str(path), fail)


def number(kind: type, low: float, high: float, wanted: str) -> Callable[[str], float]:
    """The parser of an argument from `low` to `high`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


count = number(int, 1, MAX_INT, f"a whole number from 1 to {MAX_INT}")
seconds = number(float, 0.001, MAX_INT, "a number of seconds above 0")


def http_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ArgumentTypeError("must be an http or https URL with a host")


def api_key(text: str) -> str:
    if not text.isprintable():
        raise ArgumentTypeError("holds a line break or another control character")
    return text
