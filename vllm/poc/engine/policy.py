"""Whose step is next, chat's or PoC's. No engine is needed to ask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    chat: bool
    poc: bool
    chat_in_flight: bool = False
    """A chat step is running. Between its tokens chat may only look idle."""


class StepPolicy:
    """Chat goes first, except that PoC is owed `share` of the time that both want."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._owed_seconds = 0.0
        self._chat_stalled = False
        self._poc_stalled = False
        self._last_was_poc = False

    def poc_goes(self, demand: Demand) -> bool:
        if not (demand.poc and demand.chat):
            return demand.poc
        if self._last_was_poc and self._poc_stalled:
            return False
        if not self._last_was_poc and self._chat_stalled and not demand.chat_in_flight:
            return True
        return self._owed_seconds > 0

    @property
    def poc_is_starved(self) -> bool:
        """PoC is owed time but found no room, so chat must stop taking more."""
        return self._poc_stalled and self._owed_seconds > 0

    def launched(self, poc: bool, empty: bool) -> None:
        self._last_was_poc = poc
        if poc:
            self._poc_stalled = empty
        else:
            self._chat_stalled = empty

    def charge(self, poc: bool, seconds: float) -> None:
        """Account for a finished step that the other side wanted too."""
        if self.share:
            self._owed_seconds += (self.share - poc) * seconds

    def forgive(self) -> None:
        """PoC has no work left, so it is owed nothing."""
        self._owed_seconds = min(self._owed_seconds, 0.0)
        self._poc_stalled = False
