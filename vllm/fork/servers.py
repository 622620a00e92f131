"""Helpers for the commands that start servers of their own."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO

import psutil

from vllm.fork.commands import CommandError
from vllm.fork.wills import if_killed

_STOP_SECONDS = 30
# What `stop` does, for a shell: ask the leader $0, wait a while, and kill its group.
_STOP_GROUP = """
kill -s TERM "$0"
for second in 1 2 3 4 5; do kill -s 0 "$0" && sleep 1; done
kill -s KILL -- "-$0"
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop(process: subprocess.Popen) -> None:
    """Stop a server, and wait until its workers have exited and freed their memory.

    `process` must have been started with `start_new_session=True`.
    """
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children(recursive=True)
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    deadline = time.monotonic() + _STOP_SECONDS
    while any(map(_is_alive, workers)):
        if time.monotonic() > deadline:
            raise CommandError(f"workers of the server {process.pid} will not exit")
        time.sleep(0.1)


def tied(process: subprocess.Popen) -> AbstractContextManager[None]:
    """Inside this block, `process` and its workers die if this process does.

    `process` must have been started with `start_new_session=True`.
    """
    return if_killed(["/bin/sh", "-c", _STOP_GROUP, str(process.pid)])


@contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str], log: IO[bytes]
) -> Iterator[subprocess.Popen]:
    """A server that outlives neither the block nor this process."""
    process = subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(tied(process))
            yield process
        finally:
            stop(process)
