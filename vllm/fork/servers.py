"""Helpers for the commands that start servers of their own."""

import os
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil

from vllm.fork.commands import CommandError

_STOP_SECONDS = 30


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
