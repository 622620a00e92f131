"""Whose step is next, chat's or PoC's. No engine is needed to ask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Demand:
    chat: bool
    poc: bool
    chat_in_flight: bool = False
    """A chat step is running. Between its tokens chat may only look idle."""

    @property
    def contested(self) -> bool:
        return self.chat and self.poc


class StepPolicy:
    """Chat goes first, except that PoC is owed `share` of the time that both want."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._owed_seconds = 0.0
        self._poc_stalled = False
        # Set when the last step went unused: the other side gets the next one.
        self._lend_to_poc: bool | None = None

    def poc_goes(self, demand: Demand) -> bool:
        if not demand.contested:
            return demand.poc
        if self._lend_to_poc is not None:
            return self._lend_to_poc
        return self._owed_seconds > 0

    @property
    def poc_is_starved(self) -> bool:
        """PoC is owed time but found no room, so chat must stop taking more."""
        return self._poc_stalled and self._owed_seconds > 0

    def launched(self, demand: Demand, poc: bool, empty: bool) -> None:
        stalled = empty and demand.contested and (poc or not demand.chat_in_flight)
        self._lend_to_poc = not poc if stalled else None
        if poc:
            self._poc_stalled = stalled

    def charge(self, poc: bool, seconds: float) -> None:
        """Account for a finished step that the other side wanted too."""
        if self.share:
            self._owed_seconds += (self.share - poc) * seconds

    def forgive(self) -> None:
        """PoC has no work left, so it is owed nothing."""
        self._owed_seconds = min(self._owed_seconds, 0.0)
        self._poc_stalled = False
