"""Decides whether chat or PoC gets the next step. It needs no engine to run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    """Which of the two sides has work to run."""

    chat: bool
    poc: bool
    chat_in_flight: bool = False
    """A chat step is still running, so chat may have nothing to schedule just yet."""

    @property
    def contested(self) -> bool:
        return self.chat and self.poc


class StepPolicy:
    """Chat goes first, but PoC is owed `share` of the time in which both have work."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._owed_seconds = 0.0
        self._poc_stalled = False
        # If the side that got the last step could schedule nothing, the other side gets
        # the next. This is None otherwise.
        self._lend_to_poc: bool | None = None

    def poc_goes(self, demand: Demand) -> bool:
        if not demand.contested:
            return demand.poc
        if self._lend_to_poc is not None:
            return self._lend_to_poc
        return self._owed_seconds > 0

    @property
    def poc_is_starved(self) -> bool:
        """PoC is owed time but lacks a slot or KV blocks, so no new chat may enter."""
        return self._poc_stalled and self._owed_seconds > 0

    def launched(self, demand: Demand, poc: bool, empty: bool) -> None:
        stalled = empty and demand.contested and (poc or not demand.chat_in_flight)
        self._lend_to_poc = not poc if stalled else None
        if poc:
            self._poc_stalled = stalled

    def charge(self, poc: bool, seconds: float) -> None:
        """Account for a finished step that ran while both sides had work."""
        if self.share:
            self._owed_seconds += (self.share - poc) * seconds

    def forgive(self) -> None:
        """PoC has no work left, so it is owed nothing."""
        self._owed_seconds = min(self._owed_seconds, 0.0)
        self._poc_stalled = False
