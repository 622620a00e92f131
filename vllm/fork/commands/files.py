"""Read text as editors and shells save it: UTF-8, -16 or -32, with or without a BOM."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.fork.commands.report import CommandError

_VALUE_START = re.compile(r"\S")


def decode(raw: bytes, name: str) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{name}, line {line}: not Unicode; save it as UTF-8"
        ) from None


def read_text(path: Path, max_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    if max_bytes is not None and len(raw) > max_bytes:
        raise CommandError(f"{path} is larger than {max_bytes >> 20} MiB")
    return decode(raw, str(path))


def json_values(path: Path) -> Iterator[Any]:
    """The values of a JSON or JSON Lines file, or of several such files end to end."""
    text = read_text(path)
    try:
        decoder, end = json.JSONDecoder(), 0
        while start := _VALUE_START.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            yield value
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON or JSON Lines: {error}") from None
