"""The folder of an export, which gets all of its files or none."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm.fork.commands.wills import if_killed


def _nearest(output: Path) -> Path:
    """The folder that exists on the disk where `output` will be."""
    return next(path for path in (output, *output.parents) if path.exists())


def check(output: Path) -> None:
    """Fail before a model is loaded, and not after."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists, and is not an empty folder")
    try:
        tempfile.TemporaryFile(dir=_nearest(output)).close()
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}") from None


@contextmanager
def new_folder(output: Path, last: str) -> Iterator[Path]:
    """A hidden folder, whose files become those of `output` if the block succeeds.

    An `output` that exists may be a mount point, so it is filled and not replaced. The
    file named `last`, without which nothing loads, then moves after the others.
    """
    scratch = _nearest(output) / f".export-{secrets.token_hex(8)}"
    with if_killed(["rm", "-rf", "--", str(scratch)]):
        try:
            scratch.mkdir()
            yield scratch
            if scratch.parent != output:
                output.parent.mkdir(parents=True, exist_ok=True)
                scratch.rename(output)
            elif [*output.iterdir()] != [scratch]:
                raise ValueError(f"{output} is no longer an empty folder")
            else:
                for path in sorted(scratch.iterdir(), key=lambda p: p.name == last):
                    path.rename(output / path.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
