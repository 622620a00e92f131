"""How the served weights came about: what was added to the base, and then the list.

Each step has a digest of itself and all before it. Users hold these as versions, so
they may never change.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from vllm.perturb.state import CommitKind, Settings, Step, Term, steps_of

CHECKPOINT_VERSION = "default"
VERSION_PREFIX = "perturb-"
TERM = np.dtype([("seed", "<u8"), ("sigma", "<f8"), ("rank", "u1")])
"""An encoded term. Its sigma is signed, and its rank is 0 for full-rank noise."""

# Ranks make several commits in one pass over the weights, and hold their terms for it.
_COMMITS_PER_PASS = 256
_TERMS_PER_PASS = 65_536


def encode(terms: Sequence[Term]) -> bytes:
    rows = [(term.seed, term.signed_sigma, term.rank or 0) for term in terms]
    return np.array(rows, TERM).tobytes()


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:16]


def version_of(digest: str) -> str:
    return VERSION_PREFIX + digest if digest else CHECKPOINT_VERSION


@dataclass(frozen=True, slots=True)
class Entry:
    """One list that was added to the base."""

    encoded: bytes
    is_commit: bool
    """Otherwise the sum was rounded to nearest."""
    digest: str = ""
    """Names the base that this made."""

    @property
    def terms(self) -> np.ndarray:
        return np.frombuffer(self.encoded, TERM)

    @property
    def steps(self) -> list[Step]:
        return [row if row[2] else row[:2] for row in self.terms.tolist() if row[1]]


@dataclass(frozen=True)
class History:
    settings: Settings
    commits: CommitKind
    origin: str = ""
    """Empty for the checkpoint, or the digest of what an update by other means left."""
    entries: tuple[Entry, ...] = ()
    terms: tuple[Term, ...] = ()

    def digest_at(self, count: int) -> str:
        """Names the base after that many entries."""
        return self.entries[count - 1].digest if count else self.origin

    @property
    def base_digest(self) -> str:
        return self.digest_at(len(self.entries))

    @cached_property
    def digest(self) -> str:
        """Names the weights. It is empty for the checkpoint's own."""
        if not (steps := steps_of(self.terms)):
            return self.base_digest
        return digest_of(self.settings.model_dump(), self.base_digest, steps)

    @property
    def has_commits(self) -> bool:
        return any(entry.is_commit for entry in self.entries)

    def with_terms(self, terms: Sequence[Term]) -> "History":
        return replace(self, terms=tuple(terms))

    def with_entries(self, added: Sequence[Entry]) -> "History":
        """It gives them their digests, and leaves out those that add nothing."""
        entries, digest = list(self.entries), self.base_digest
        settings = self.settings.model_dump()
        for entry in added:
            if steps := entry.steps:
                kind = [self.commits] * entry.is_commit
                digest = digest_of(settings, digest, steps, *kind)
                entries.append(replace(entry, digest=digest))
        return replace(self, entries=tuple(entries))

    def goes_on_from(self, other: "History") -> bool:
        count = len(other.entries)
        return count <= len(self.entries) and self.digest_at(count) == other.base_digest

    def calls(self, start: int) -> Iterator[tuple[Any, ...]]:
        """What ranks that hold the first `start` entries are asked, for the rest."""
        lists: list[list[Step]] = []
        for number, entry in enumerate(self.entries[start:], start + 1):
            if not entry.is_commit:
                yield from [("write", entry.steps), ("store",)]
                continue
            lists.append(entry.steps)
            if (
                number == len(self.entries)
                or not self.entries[number].is_commit
                or len(lists) == _COMMITS_PER_PASS
                or sum(map(len, lists)) >= _TERMS_PER_PASS
            ):
                yield "commit", lists, number - len(lists) + 1
                lists = []
