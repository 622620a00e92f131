"""The hosts, and what the judge holds against them."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from threading import Lock

MODEL = "org/model"
PATIENCE_SECONDS = 300
"""Far above the network's limits, which benchmarks measure and tests do not."""


@dataclass(frozen=True)
class Host:
    key: str
    url: str


class Harm(StrEnum):
    CONVICTION = "conviction"
    MISS = "miss"
    """Work that earned nothing."""
    LOST_VOTE = "lost vote"
    SLOW_START = "slow start"
    """An early share that is too low. A host's second is a conviction."""


@dataclass(frozen=True)
class Finding:
    harm: Harm
    key: str
    cause: str


@dataclass
class Ledger:
    findings: list[Finding] = field(default_factory=list)
    seen: Counter[str] = field(default_factory=Counter)
    """What went by the rules, so that a test can tell a clean epoch from no work."""
    _lock: Lock = field(default_factory=Lock)

    def charge(self, harm: Harm, host: Host, cause: str) -> None:
        self.findings.append(Finding(harm, host.key, cause))

    def note(self, event: str) -> None:
        with self._lock:
            self.seen[event] += 1

    def against(self, host: Host, harm: Harm) -> list[str]:
        return [f.cause for f in self.findings if (f.key, f.harm) == (host.key, harm)]
