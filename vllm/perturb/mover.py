"""Take the ranks' base from one history to another, by the shortest way.

That starts from the base that they hold, from a snapshot in the journal, or from the
checkpoint, and makes the entries that are left. Snapshots are taken often enough that
few are left, however long the run is.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.logger import init_logger
from vllm.perturb.errors import PerturbError
from vllm.perturb.history import History
from vllm.perturb.journal import Journal

logger = init_logger(__name__)

# However large the model is, snapshots take at most a tenth of the time of commits.
_WORK_PER_SNAPSHOT = 10


class Itinerary(NamedTuple):
    first_call: tuple[str, ...] | None
    """None to go on from the base that is held."""
    num_entries: int
    """How many the base holds after that call."""


class Mover:
    def __init__(
        self,
        on_ranks: Callable[..., list[Any]],
        held: History,
        journal: Journal | None,
        snapshot_seconds: float,
    ) -> None:
        self.held: History | None = held
        """What the ranks have added to their base. None after a failure there."""
        self._on_ranks = on_ranks
        self._journal = journal
        self._snapshot_seconds = self._due_seconds = snapshot_seconds
        self._unsaved_seconds = 0.0
        """How long it took to make the entries that no snapshot holds."""

    def itinerary_to(self, wanted: History) -> Itinerary:
        """Any rank may refuse here, while nothing has been touched."""
        itinerary = Itinerary(("reload",), 0)
        if self.held is not None and wanted.goes_on_from(self.held):
            itinerary = Itinerary(None, len(self.held.entries))
            if itinerary.num_entries == len(wanted.entries):
                return itinerary
        if wanted.has_commits:
            self._on_ranks("check_commit")
        is_one_more = not itinerary.first_call and itinerary.num_entries + 1 == len(
            wanted.entries
        )
        if self._journal is not None and not is_one_more:
            for count in self._journal.snapshots_of(wanted):
                folder = str(self._journal.snapshot_folder(wanted.digest_at(count)))
                if count > itinerary.num_entries and all(
                    self._on_ranks("has_snapshot", folder)
                ):
                    return Itinerary(("load_snapshot", folder), count)
        if itinerary.first_call:
            self._on_ranks("check_reload")
        return itinerary

    def move(self, wanted: History, itinerary: Itinerary) -> int:
        """Follow it with a `write`. Returns how many elements the last pass changed."""
        self.held, num_changed = None, 0
        if itinerary.first_call:
            self._on_ranks(*itinerary.first_call)
            self._unsaved_seconds = 0
        for call in wanted.calls(itinerary.num_entries):
            start = time.perf_counter()
            replies = self._on_ranks(*call)
            self._unsaved_seconds += time.perf_counter() - start
            if call[0] != "store":
                num_changed = sum(replies)
        self.held = wanted
        return num_changed

    def snapshot_if_due(self) -> None:
        """The records alone can make the base again, so a failure is no error."""
        journal, held = self._journal, self.held
        if journal is None or held is None or not held.entries:
            return
        if self._unsaved_seconds <= self._due_seconds:
            return
        start, self._unsaved_seconds = time.perf_counter(), 0

        def folder(count: int) -> str:
            return str(journal.snapshot_folder(held.digest_at(count)))

        try:
            self._on_ranks("save_snapshot", folder(len(held.entries)))
            # The one before stays, for a step back.
            outdated = [folder(count) for count in journal.snapshots_of(held)[2:]]
            self._on_ranks("drop_snapshots", outdated)
        except PerturbError as error:
            logger.warning("No snapshot was saved, so a resume will be slow: %s", error)
        journal.prune()
        if self._snapshot_seconds:
            seconds = _WORK_PER_SNAPSHOT * (time.perf_counter() - start)
            self._due_seconds = max(self._snapshot_seconds, seconds)
