"""Every base that was served, on disk, so that a crash loses no commit.

A record is one entry of a history. It is a file that is named by its digest and by its
parent's, never changes, and appears whole or not at all. So the servers of a machine
share one journal without a lock, and going back to an earlier base destroys nothing.
Later releases must read these files.
"""

import os
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.perturb.errors import JournalError, Refusal
from vllm.perturb.history import Entry, History, digest_of, version_of
from vllm.perturb.state import Recipe

logger = init_logger(__name__)

MAX_BYTES = 4 << 30
"""Of the records of one checkpoint under one set of flags."""

_NAME = re.compile(r"(\d+)-([0-9a-f]{16})-([0-9a-f]{16}|)\.record")
_DISK_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 7 * 86_400


class _Record(NamedTuple):
    number: int
    digest: str
    parent: str

    @classmethod
    def of(cls, history: History, number: int) -> "_Record":
        return cls(number, history.digest_at(number), history.digest_at(number - 1))

    @property
    def name(self) -> str:
        return f"{self.number}-{self.digest}-{self.parent}.record"

    def content(self, entry: Entry) -> bytes:
        body = (b"C" if entry.is_commit else b"N") + entry.encoded
        return body + zlib.crc32(self.name.encode() + body).to_bytes(4, "little")


def root_of(setting: str) -> Path | None:
    """The folder that `--perturb-journal` means."""
    if setting == "off":
        return None
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(setting or f"{state}/vllm/perturb")).absolute()


class Journal:
    def __init__(self, root: Path, start: Recipe) -> None:
        """`start` is the engine's blank recipe, which says whose records these are."""
        assert start.checkpoint is not None
        self._root, self._start = root, start
        key = digest_of(start.checkpoint.fingerprint, start.flags(has_commits=True))
        self.folder = root / key
        self._sound: set[str] = set()
        """The digests of the records that this process has written or read."""

    def snapshot_folder(self, digest: str) -> Path:
        return self._root / "snapshots" / f"{self.folder.name}-{digest}"

    def snapshots_of(self, history: History) -> list[int]:
        """After how many of its entries a snapshot was taken, latest first."""
        names = self._list(self._root / "snapshots")
        found = {name.removeprefix(f"{self.folder.name}-") for name in names}
        counts = range(len(history.entries), 0, -1)
        return [count for count in counts if history.digest_at(count) in found]

    @staticmethod
    def _list(folder: Path) -> list[str]:
        try:
            return os.listdir(folder)
        except OSError:  # It holds nothing for us, and a commit will name the cause.
            return []

    def _records(self) -> dict[str, _Record]:
        matches = filter(None, map(_NAME.fullmatch, self._list(self.folder)))
        return {m[2]: _Record(int(m[1]), m[2], m[3]) for m in matches}

    def _stats(self) -> dict[_Record, os.stat_result]:
        found = {}
        for record in self._records().values():
            with suppress(OSError):  # Another server has just pruned it.
                found[record] = (self.folder / record.name).stat()
        return found

    def runs(self) -> list[dict[str, Any]]:
        """The bases at which some server stopped or still is, newest first."""
        times = {record: stat.st_mtime for record, stat in self._stats().items()}
        left: dict[str, float] = {}
        for record, served in times.items():
            left[record.parent] = max(served, left.get(record.parent, 0))
        return [
            {
                "base_version": version_of(record.digest),
                "num_commits": record.number,
                "time": datetime.fromtimestamp(served, UTC).isoformat("T", "seconds"),
            }
            for record, served in sorted(times.items(), key=lambda item: -item[1])
            if served > left.get(record.digest, 0)
        ]

    def read(self, version: str, start: History) -> History:
        """The history of that base. `start` gives the settings."""
        records, chain = self._records(), []
        record = next(
            (r for r in records.values() if version_of(r.digest) == version), None
        )
        if record is None:
            raise Refusal(
                f"{self.folder}, the journal of this checkpoint, dtype and settings, "
                f"has no base {version!r:.100}; GET /perturbation/journal lists runs"
            )
        for _ in range(record.number - 1):
            chain.append(record)
            if (record := records.get(record.parent)) is None:
                missing = f"commit {chain[-1].number - 1} of {version}"
                raise JournalError(f"{missing} is missing from {self.folder}")
        entries = tuple(map(self._entry, [record, *reversed(chain)]))
        return replace(start, origin=record.parent, entries=entries, terms=())

    def _entry(self, record: _Record) -> Entry:
        path = self.folder / record.name
        self._sound.discard(record.digest)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise JournalError(f"cannot read {path}: {error.strerror}") from None
        entry = Entry(content[1:-4], content[:1] == b"C", record.digest)
        if content != record.content(entry):
            raise JournalError(
                f"{path} is damaged. The run is whole up to "
                f"{version_of(record.parent)}, and can be resumed from there"
            )
        self._sound.add(record.digest)
        return entry

    def _missing(self, history: History) -> Iterator[tuple[Path, bytes]]:
        """Oldest first, as their times tell where a run ends."""
        count = len(history.entries)
        # Records are pruned from the end, so those before one that is there are too.
        while count and not (
            history.digest_at(count) in self._sound
            and (self.folder / _Record.of(history, count).name).exists()
        ):
            count -= 1
        for number, entry in enumerate(history.entries[count:], count + 1):
            record = _Record.of(history, number)
            path, content = self.folder / record.name, record.content(entry)
            if not path.exists() or path.read_bytes() != content:
                yield path, content

    @contextmanager
    def saving(self, history: History) -> Iterator[Callable[[], None]]:
        """Write the records that are missing, and give the call that makes them count.

        So a full disk refuses a commit before the weights move, and a commit that
        fails leaves no record.
        """
        drafts: list[tuple[Path, Path]] = []

        def publish() -> None:
            new = [path for _, path in drafts if not path.exists()]
            try:
                for draft, path in drafts:
                    draft.replace(path)
                last = _Record.of(history, len(history.entries))
                now = time.time_ns()  # A file's own time is too coarse to order them.
                os.utime(self.folder / last.name, ns=(now, now))
                for folder in (self.folder, self._root):
                    _sync(folder)
            except OSError:
                for path in reversed(new):
                    with suppress(OSError):
                        path.unlink()
                raise
            self._sound.update(entry.digest for entry in history.entries)

        try:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                if not (about := self.folder / "about.json").exists():
                    about.write_text(self._start.model_dump_json(indent=2) + "\n")
                for path, content in self._missing(history):
                    draft = self.folder / f"{secrets.token_hex(8)}.draft"
                    drafts.append((draft, path))
                    draft.write_bytes(content)
                    _sync(draft)
            except OSError as error:
                raise JournalError(
                    f"nothing was changed, as the journal {self.folder} cannot be "
                    f"written: {error.strerror}. Make room, or give --perturb-journal "
                    "another folder, or off"
                ) from None
            yield publish
        finally:
            for draft, _ in drafts:
                with suppress(OSError):
                    draft.unlink()

    def prune(self) -> None:
        """Past the limit, drop the runs that were served longest ago."""
        for draft in self.folder.glob("*.draft"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()
        stats = self._stats()
        sizes = {r: max(stat.st_size, _DISK_BLOCK_BYTES) for r, stat in stats.items()}
        if (excess := sum(sizes.values()) - MAX_BYTES) <= 0:
            return
        # A record was last needed when the latest of those that follow it was.
        needed = {record.digest: stat.st_mtime_ns for record, stat in stats.items()}
        for _, digest, parent in sorted(stats, reverse=True):
            needed[parent] = max(needed[digest], needed.get(parent, 0))
        newest, count = max(needed.values()), 0
        for record in sorted(stats, key=lambda r: (needed[r.digest], -r.number)):
            if excess <= 0 or needed[record.digest] == newest:
                break
            with suppress(OSError):
                (self.folder / record.name).unlink()
                excess, count = excess - sizes[record], count + 1
        if count:
            logger.warning(
                "The journal %s was over %d GiB, so %d commits of its oldest runs were "
                "deleted",
                self.folder,
                MAX_BYTES >> 30,
                count,
            )


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
