"""Do long work on the event loop without keeping /health, or anyone's tokens, waiting.

A thread would not do: the work is Python's, so the loop would wait for the GIL after
each of its system calls, and tokenizers are not made to be shared.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import lru_cache

_SLICE_SECONDS = 0.002


class _Turns:
    def __init__(self) -> None:
        self.queue = asyncio.Lock()
        self.deadline = 0.0


@lru_cache(1)
def _turns_of(loop: asyncio.AbstractEventLoop) -> _Turns:
    return _Turns()


async def turn() -> None:
    """Call it before each small piece of work.

    All callers share one slice in each pass of the loop, however many they are.
    """
    turns = _turns_of(asyncio.get_running_loop())
    if time.monotonic() >= turns.deadline:
        async with turns.queue:
            await asyncio.sleep(0)
            turns.deadline = time.monotonic() + _SLICE_SECONDS


async def blocks(length: int, size: int) -> AsyncIterator[slice]:
    """Slices that cover `length` items, each in its turn."""
    for start in range(0, length, size):
        await turn()
        yield slice(start, min(start + size, length))
