"""Paths, the upstream pin, and the error that ends a build with one message."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(SystemExit):
    """Exits with its message and no traceback, under make and pip alike."""

    def __init__(self, message: str) -> None:
        super().__init__(f"error: {message}")


@dataclass(frozen=True)
class Pin:
    version: str
    torch: str
    revision: int
    cutlass: str
    sha256: dict[str, str]


PIN = Pin(**tomllib.loads((ROOT / "upstream.toml").read_text()))


def cache_dir() -> Path:
    if chosen := os.environ.get("POC_BUILD_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-poc"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(files: Iterable[Path], *facts: str) -> str:
    """A short key that changes with any file's name or content, or any fact."""
    parts = [*facts, *(f"{path.name}:{sha256(path)}" for path in sorted(files))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:20]


def once(cached: Path, make: Callable[[Path], None]) -> Path:
    """Make `cached` unless it exists, under a lock.

    `make` must write a file of the same name into the folder that it is given.
    """
    if cached.exists():
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    with cached.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cached.exists():
            with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
                make(Path(folder))
                Path(folder, cached.name).replace(cached)
    return cached


def run(
    *command: str | Path,
    failure: str,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
) -> bytes:
    """Return a command's output, or raise `failure` with the end of that output."""
    if shutil.which(command[0]) is None:
        raise BuildError(f"{failure}: `{command[0]}` is not installed")
    done = subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True)
    if done.returncode:
        lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
        raise BuildError("\n  ".join([f"{failure}:", *lines[-40:]]))
    return done.stdout
