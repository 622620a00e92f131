"""Write files whole or not at all."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from vllm.fork.commands.report import CommandError
from vllm.poc.cli.recording import Answers


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path, num_bytes: int = 1) -> None:
    """Fail before the work, not after it."""
    with _explained(path):
        if path.exists() and not path.is_file():
            raise CommandError(f"cannot write {path}: it is not a regular file")
        folder = path.resolve().parent
        # A full disk still takes an empty file.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\n")
        # Some file systems in user space give every size as 0.
        if (disk := shutil.disk_usage(folder)).total and disk.free < num_bytes:
            raise CommandError(
                f"cannot write {path}: it needs {num_bytes:,} bytes, and its disk has "
                f"{disk.free:,} free"
            )


def append(path: Path, data: bytes) -> None:
    """Add all of `data` to a file, or none of it."""
    with _explained(path), path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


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


def artifact(nonce: int, answer: str, decode: bool) -> dict[str, Any]:
    return {"nonce": nonce, "k_points" if decode else "vector_b64": answer}


def text(header: dict[str, Any], answers: Answers, decode: bool) -> str:
    """One JSON object, with a line for each key and each artifact."""
    lines = (f"  {json.dumps(k)}: {json.dumps(v)},\n" for k, v in header.items())
    artifacts = ",\n".join(
        f"    {json.dumps(artifact(nonce, answers[nonce], decode))}"
        for nonce in sorted(answers)
    )
    return f'{{\n{"".join(lines)}  "artifacts": [\n{artifacts}\n  ]\n}}\n'


def write(path: Path, header: dict[str, Any], answers: Answers, decode: bool) -> None:
    with atomically(path) as file:
        file.write(text(header, answers, decode).encode())
