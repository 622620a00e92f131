"""A rank's base in a file, from which a resume starts.

A snapshot is a folder with a file for each rank: its tensors' bytes, and their CRC. It
only saves time, as the journal's records make the same bits. So one that is damaged is
passed over, and the oldest make room for a new one.
"""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from vllm.logger import init_logger
from vllm.perturb.errors import Refusal

logger = init_logger(__name__)

MAX_SNAPSHOTS = 8
_CHUNK_BYTES = 16 << 20
_CRC_BYTES = 4


def _chunks(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        yield from tensor.view(-1).view(torch.uint8).split(_CHUNK_BYTES)


def _make_room(folder: Path, size: int) -> None:
    """Snapshots take at most half of the space that would be free without them."""
    found = []
    for other in folder.parent.iterdir():
        with suppress(OSError):  # Other ranks and servers are at work here too.
            taken = sum(path.stat().st_size for path in other.iterdir())
            found.append((other.stat().st_mtime, taken, other))
    free = shutil.disk_usage(folder).free + sum(taken for _, taken, _ in found)
    if size > free // 2:
        raise Refusal(
            f"it needs {size / 2**30:.2f} GiB, which is over half of the room in "
            f"{folder.parent}; see --perturb-journal"
        )
    others = sorted((each for each in found if each[2] != folder), reverse=True)
    for count, (_, taken, other) in enumerate(others, 2):
        size += taken
        if count > MAX_SNAPSHOTS or size > free // 2:
            shutil.rmtree(other, ignore_errors=True)


def save(path: Path, tensors: Sequence[torch.Tensor], num_local_ranks: int) -> None:
    draft = path.with_name(f"{secrets.token_hex(8)}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, num_local_ranks * sum(t.nbytes for t in tensors))
        with draft.open("wb") as file:
            crc = 0
            for chunk in _chunks(tensors):
                data = chunk.cpu().numpy().data
                crc = zlib.crc32(data, crc)
                file.write(data)
            file.write(crc.to_bytes(_CRC_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}") from None
    finally:
        drop(draft)


def drop(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    with suppress(OSError):
        path.parent.rmdir()  # If it was the last.


def _read(path: Path, tensors: Sequence[torch.Tensor], is_loading: bool) -> bool:
    """Whether the file is whole."""
    buffer, crc = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu"), 0
    with path.open("rb") as file:
        for chunk in _chunks(tensors):
            part = buffer[: len(chunk)]
            file.readinto(data := part.numpy().data)
            crc = zlib.crc32(data, crc)
            if is_loading:
                chunk.copy_(part)
        return file.read(_CRC_BYTES + 1) == crc.to_bytes(_CRC_BYTES, "little")


def is_whole(path: Path, tensors: Sequence[torch.Tensor]) -> bool:
    with suppress(OSError):
        if _read(path, tensors, is_loading=False):
            with suppress(OSError):
                os.utime(path.parent)  # It is now the last to make room.
            return True
        logger.warning("The snapshot %s is damaged, and is passed over", path)
    return False


def load(path: Path, tensors: Sequence[torch.Tensor]) -> None:
    if not _read(path, tensors, is_loading=True):
        raise RuntimeError(f"{path} changed while it was read")
