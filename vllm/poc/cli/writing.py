"""Write files whole or not at all."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from vllm.poc.cli.recording import Answers
from vllm.poc.cli.report import CommandError


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Fail before the work, not after it."""
    with _explained(path):
        if path.exists() and not path.is_file():
            raise CommandError(f"cannot write {path}: it is not a regular file")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


@contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    with _explained(path):
        target = path.resolve()
        # `tempfile` is not used, because only their owner can read its files.
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write(path: Path, header: dict[str, Any], answers: Answers, decode: bool) -> None:
    """One JSON object, with a line for each key and each artifact."""
    key = "k_points" if decode else "vector_b64"
    lines = (f"  {json.dumps(k)}: {json.dumps(v)},\n" for k, v in header.items())
    artifacts = ",\n".join(
        f"    {json.dumps({'nonce': nonce, key: answers[nonce]})}"
        for nonce in sorted(answers)
    )
    with atomically(path) as file:
        text = f'{{\n{"".join(lines)}  "artifacts": [\n{artifacts}\n  ]\n}}\n'
        file.write(text.encode())
