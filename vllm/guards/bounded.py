"""Call a function on a caller's input, and kill it if it takes too much.

A thread cannot be stopped, and a regex holds the interpreter's lock, so the function
runs in a helper process. A helper is forked at first need, as a fresh one would spend
seconds on imports. It serves call after call, and ends when its parent does.
"""

import gc
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

import psutil

T = TypeVar("T")

MAX_BYTES = 2 << 30
_POLL_SECONDS = 0.05
# The limit is on CPU time, so that a busy machine refuses nothing. This many times as
# long on the clock, a helper is taken to be stuck.
_PATIENCE = 20


class Overrun(Exception):
    """The function used up its time or its memory, or ended its process."""


def _serve(pipe: Connection) -> NoReturn:
    try:
        # The parent's objects must not be finalised here, nor its sockets kept open.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF):
            signal.signal(number, signal.SIG_DFL)
        null = os.open(os.devnull, os.O_RDWR)
        for name in os.listdir("/proc/self/fd"):
            if int(name) != pipe.fileno():
                os.dup2(null, int(name))
        while True:
            seconds, function, args = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            result = function(*args)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(result)
    finally:
        os._exit(0)


@dataclass
class _Helper:
    pid: int
    pipe: Connection

    @staticmethod
    def fork() -> "_Helper":
        ours, theirs = Pipe()
        if (pid := os.fork()) == 0:
            _serve(theirs)
        theirs.close()
        return _Helper(pid, ours)

    def call(self, seconds: float, function: Callable[..., T], args: Any) -> T:
        """Memory is watched from here, as a library may catch a failed `malloc`."""
        process = psutil.Process(self.pid)
        # Read before the helper starts, or what it has taken by then would not count.
        most_bytes = process.memory_info().rss + MAX_BYTES
        self.pipe.send((seconds, function, args))
        deadline = time.monotonic() + seconds * _PATIENCE
        while not self.pipe.poll(_POLL_SECONDS):
            if time.monotonic() > deadline or process.memory_info().rss > most_bytes:
                raise Overrun
        return self.pipe.recv()

    def kill(self) -> None:
        self.pipe.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


class Helpers:
    """It grows to as many helpers as threads have called it at once."""

    def __init__(self) -> None:
        self._idle: list[_Helper] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def _take(self) -> _Helper:
        with suppress(IndexError):
            # An idle helper has something to read only if it has died.
            while (helper := self._idle.pop()).pipe.poll():
                helper.kill()
            return helper
        return _Helper.fork()

    def call(self, seconds: float, function: Callable[..., T], *args: Any) -> T:
        """`function` must not raise. It, its arguments and its result are pickled."""
        helper = self._take()
        try:
            result = helper.call(seconds, function, args)
        except BaseException as error:
            helper.kill()
            if isinstance(error, EOFError | OSError | psutil.Error):
                raise Overrun from None
            raise
        self._idle.append(helper)
        return result
