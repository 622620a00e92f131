"""Let a command end in good order when it is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def _stop_signals() -> list[signal.Signals]:
    """Under nohup, SIGHUP must stay ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_ignored else [signal.SIGHUP])]


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat each of those signals as Ctrl-C, so that the command cleans up."""
    before = {n: signal.signal(n, signal.default_int_handler) for n in _stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def on_signals(handler: Callable[[], object]) -> Iterator[None]:
    """Have the running event loop call `handler` for each of those signals."""
    loop = asyncio.get_running_loop()
    signals = _stop_signals()
    before = {number: signal.getsignal(number) for number in signals}
    for number in signals:
        loop.add_signal_handler(number, handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            loop.remove_signal_handler(number)
            signal.signal(number, previous)
