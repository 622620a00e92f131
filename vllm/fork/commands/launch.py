"""Start a server on loopback, and afterwards stop it with its workers."""

import asyncio
import math
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
from yarl import URL

from vllm.fork.commands.client import Client
from vllm.fork.commands.report import CommandError
from vllm.fork.commands.wills import if_killed

_POLL_SECONDS = 0.5
_STOP_SECONDS = 30
_ERROR = re.compile(r"\b(?:\w*Error|error): .+")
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


@dataclass(frozen=True)
class Server:
    url: URL
    api_key: str
    process: subprocess.Popen
    log: Path

    def _first_error(self) -> str:
        """The later ones only report the exit."""
        text = self.log.read_text(errors="replace")
        lines = (line for line in text.splitlines() if "WARNING" not in line)
        found = next(filter(None, map(_ERROR.search, lines)), None)
        return found[0][:300] if found else "its log names no error"

    async def wait_until_up(self, seconds: float = math.inf, flag: str = "") -> None:
        """`flag` is the one with which a user can give it more than `seconds`."""
        client, deadline = Client(self.url, self.api_key), time.monotonic() + seconds
        while self.process.poll() is None:
            with suppress(CommandError):
                await client.fetch("/version")
                return
            if time.monotonic() > deadline:
                raise CommandError(f"did not start within {flag}, {seconds:g} s")
            await asyncio.sleep(_POLL_SECONDS)
        status = self.process.returncode
        raise CommandError(f"exited with {status} at start-up: {self._first_error()}")


@contextmanager
def serving(
    command: Sequence[str], env: Mapping[str, str], log: Path
) -> Iterator[Server]:
    """Run a command such as `vllm serve MODEL` on a free port, under a fresh key."""
    port, api_key = free_port(), secrets.token_hex()
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    # A `vllm` folder in the working directory must not shadow the installed one.
    env = {**env, "VLLM_API_KEY": api_key, "PYTHONSAFEPATH": "1"}
    with log.open("wb") as file, running(command, env, file) as process:
        yield Server(URL(f"http://127.0.0.1:{port}"), api_key, process, log)
