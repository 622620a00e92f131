"""Read the records of a log one at a time, whatever its size.

The file is JSON Lines, a JSON list, or several of either end to end. A log is often cut
off, or has a line of something else, so a record that cannot be read costs only itself.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TextIO

from vllm.fork.commands.report import CommandError

MAX_RECORD_CHARS = 1 << 29
"""An answer of 400,000 tokens with 20 top entries each takes about as many."""
_READ_CHARS = 1 << 20
# An error this near the end of the text may be only a cut word, such as -Infinity.
_LONGEST_WORD = 16
_VALUE = re.compile(r"[^\s,\ufeff]")
_NEXT_RECORD = re.compile(r"\n(?=[^\s}\]])")
_NOT_UNICODE = re.compile(r"[\udc80-\udcff]")
_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


@dataclass(frozen=True)
class Unreadable:
    cause: str
    is_cut_end: bool = False
    """The file ends inside it, as that of a running or killed logger does."""


class _Reader:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._num_lines = "", 0, 0
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_RECORD_CHARS:
            raise self._error(f"a record has over {MAX_RECORD_CHARS:,} characters")
        if more := self._file.read(max(_READ_CHARS, len(rest))):
            self._num_lines += self._text.count("\n", 0, self._at)
            self._text, self._at = rest + more, 0
        return bool(more)

    def _error(self, cause: str) -> CommandError:
        line = self._num_lines + self._text.count("\n", 0, self._at) + 1
        return CommandError(f"{self._path}, line {line}: {cause}")

    def _seek(self, pattern: re.Pattern) -> str:
        """Go to the next match, and return its first character, or nothing at EOF."""
        while not (found := pattern.search(self._text, self._at)):
            self._at = max(self._at, len(self._text) - 1)
            if not self._read_more():
                self._at = len(self._text)
                return ""
        self._at = found.start()
        return self._text[self._at]

    def _skip_brackets(self) -> None:
        while True:
            depth = 0
            for found in _BRACKET.finditer(self._text, self._at):
                depth += (found[0] in "[{") - (found[0] in "]}")
                if not depth:
                    self._at = found.end()
                    return
            if not self._read_more():
                self._at += 1
                self._seek(_NEXT_RECORD)
                return

    def _value(self, is_in_list: bool) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                rest = self._text[error.pos : error.pos + _LONGEST_WORD]
                is_open = error.msg.startswith("Unterminated")
                is_open |= len(rest) < _LONGEST_WORD and "}" not in rest
                if not (is_open and self._read_more()):
                    return self._broken(error, is_open, is_in_list)
            except (RecursionError, ValueError):
                self._skip_brackets()
                return Unreadable("it nests too deeply, or has a number too long")
            else:
                if end < len(self._text) or not self._read_more():
                    if _NOT_UNICODE.search(self._text, self._at, end):
                        value = Unreadable("it is not Unicode; save the log as UTF-8")
                    self._at = end
                    return value

    def _broken(
        self, error: json.JSONDecodeError, is_open: bool, is_in_list: bool
    ) -> Unreadable:
        cause = f"it is not JSON: {error.msg.removesuffix(' at')}"
        if is_in_list and not is_open:  # There is no telling where the next one begins.
            raise self._error(cause)
        if is_in_list:
            self._at = len(self._text)
        elif self._seek(_NEXT_RECORD) or not is_open:
            return Unreadable(cause)
        return Unreadable("the file ends inside it", is_cut_end=True)

    def records(self) -> Iterator[Any]:
        is_in_list = False
        while first := self._seek(_VALUE):
            if first == ("]" if is_in_list else "["):
                is_in_list, self._at = not is_in_list, self._at + 1
            else:
                yield self._value(is_in_list)


def read(path: Path) -> Iterator[Any]:
    """Each record, or an `Unreadable` in its place."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            # A cut may split a character, which must not cost the records before it.
            text = TextIOWrapper(raw, encoding, errors="surrogateescape")
            yield from _Reader(text, path).records()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise CommandError(f"{path} is not Unicode; save it as UTF-8") from None
