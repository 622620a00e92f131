"""Start a server as the node manager would, and measure how it mines."""

import asyncio
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from yarl import URL

from vllm.fork.servers import free_port, running
from vllm.poc.cli import flags
from vllm.poc.cli.candidates import Setting
from vllm.poc.cli.client import POW, Client, connect, work
from vllm.poc.cli.recording import Challenge
from vllm.poc.cli.report import CommandError, progress

_POLL_SECONDS = 0.1
_STALL_SECONDS = 600
_ERROR = re.compile(r"\b(?:\w*Error|error): .+")


def _cause(log: Path) -> str:
    """The first error in the log, since the later ones only report the exit."""
    text = log.read_text(errors="replace")
    lines = (line for line in text.splitlines() if "WARNING" not in line)
    found = next(filter(None, map(_ERROR.search, lines)), None)
    return found[0][:300] if found else "its log names no error"


async def _wait_until_up(
    client: Client, process: subprocess.Popen, log: Path, seconds: float
) -> None:
    start = time.monotonic()
    with progress("starting", None, bar_format="{desc}: {elapsed}") as bar:
        while process.poll() is None:
            with suppress(CommandError):
                await client.status()
                return
            if time.monotonic() - start > seconds:
                raise CommandError(
                    f"did not start within --start-timeout, {seconds:g} s"
                )
            await asyncio.sleep(5 * _POLL_SECONDS)
            bar.refresh()
    raise CommandError(f"did not start: {_cause(log)}")


@asynccontextmanager
async def serving(
    model: str, setting: Setting, log: Path, start_timeout: float
) -> AsyncIterator[Client]:
    port, api_key = free_port(), secrets.token_hex()
    command = [sys.executable, "-m", "vllm.poc.mlnode", f"--model={model}"]
    command += [*flags.words(setting.flags), "--host=127.0.0.1", f"--port={port}"]
    ours = {
        "VLLM_API_KEY": api_key,
        # The trial must test the decode kernels that mine. One-pass validation would
        # run the prefill kernels instead.
        "POC_DECODE_VALIDATION": "stepwise",
        # A `vllm` folder in the working directory must not shadow the installed one.
        "PYTHONSAFEPATH": "1",
    }
    env = os.environ | setting.variables | ours
    with log.open("wb") as file, running(command, env, file) as process:
        async with connect(
            URL(f"http://127.0.0.1:{port}"), api_key, may_be_manager=False
        ) as client:
            await _wait_until_up(client, process, log, start_timeout)
            yield client


async def nonces_per_minute(
    client: Client, challenge: Challenge, seconds: float
) -> float:
    """The rate of a real round, up to the last nonce that it finished in time.

    The decode scheme's nonces finish in large groups, so a count at a fixed time would
    favour one batch size by luck. A round that has finished none in time runs on until
    it has.
    """
    await client.submit("init/generate", work(challenge, None), needs="status")
    start = time.monotonic()
    elapsed, num_mined, rate = 0.0, 0, 0.0
    shape = "{l_bar}{bar}| {elapsed}{postfix}"
    with progress("mining", seconds, bar_format=shape) as bar:
        while elapsed < seconds or not num_mined:
            await asyncio.sleep(_POLL_SECONDS)
            if not (stats := (await client.status())["stats"]):
                raise CommandError("its round failed")
            elapsed = time.monotonic() - start
            if not num_mined and elapsed > seconds + _STALL_SECONDS:
                raise CommandError("its round finished no nonce")
            if stats["total_processed"] > num_mined:
                num_mined = stats["total_processed"]
                rate = 60 * num_mined / elapsed
            bar.n = min(elapsed, seconds)
            bar.set_postfix_str(f"{rate:,.0f} nonces a minute")
    await client.call(f"{POW}/stop", {}, needs="status")
    return rate
