"""Keep what `mine` has mined, if it is killed or its file cannot be written."""

import json
import secrets
import sys
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vllm.fork.commands.report import CommandError, tell
from vllm.poc.cli import writing
from vllm.poc.cli.recording import Answers

_MAX_STEM = 40  # So that the name fits, even at 4 bytes to a character.


class Keeper:
    """Until `save` succeeds, a journal beside the output holds what has arrived.

    The journal is JSON Lines, which every command reads.
    """

    def __init__(self, output: Path, decode: bool) -> None:
        self._output, self._decode = output, decode
        self._stem = f"{output.stem[:_MAX_STEM]}.{secrets.token_hex(4)}"
        self._journal = output.with_name(f"{self._stem}.partial.jsonl")
        self._num_noted = 0
        self._is_broken = False

    def note(self, header: dict[str, Any], answers: Answers) -> None:
        """`answers` only ever grows, so its newest entries are its last."""
        if self._is_broken or not (num_new := len(answers) - self._num_noted):
            return
        new = [*islice(reversed(answers.items()), num_new)]
        artifacts = [writing.artifact(*item, self._decode) for item in reversed(new)]
        line = json.dumps(header | {"artifacts": artifacts}) + "\n"
        try:
            writing.append(self._journal, line.encode())
        except CommandError as error:
            self._is_broken = True
            tell("note", f"{error}; mining goes on in memory")
        self._num_noted = len(answers)

    def save(self, header: dict[str, Any], answers: Answers) -> None:
        """Write the output, or else raise an error that says where the work is."""
        try:
            writing.write(self._output, header, answers, self._decode)
        except CommandError as error:
            place = self._rescue(header, answers)
            kept = f"the {len(answers):,} artifacts are {place}"
            raise CommandError(f"{error}; {kept}") from None
        self._drop_journal()

    def _drop_journal(self) -> None:
        with suppress(OSError):
            self._journal.unlink()

    def _rescue(self, header: dict[str, Any], answers: Answers) -> str:
        for folder in Path.cwd, tempfile.gettempdir:
            with suppress(CommandError, OSError):
                path = Path(folder(), f"{self._stem}.json")
                writing.write(path, header, answers, self._decode)
                self._drop_journal()
                return f"in {path}"
        sys.stdout.write(writing.text(header, answers, self._decode))
        sys.stdout.flush()
        return "on stdout, since no folder took them"
