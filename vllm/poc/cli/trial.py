"""Start a server as the node manager would, and measure how it mines."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from vllm.fork.commands import launch
from vllm.fork.commands.report import CommandError, progress
from vllm.poc.cli import flags
from vllm.poc.cli.candidates import Setting
from vllm.poc.cli.client import POW, PocClient, work
from vllm.poc.cli.recording import Challenge

_POLL_SECONDS = 0.1
_STALL_SECONDS = 600


@asynccontextmanager
async def serving(
    model: str, setting: Setting, log: Path, start_timeout: float
) -> AsyncIterator[PocClient]:
    command = [sys.executable, "-m", "vllm.poc.mlnode", f"--model={model}"]
    # The trial must test the decode kernels that mine. One-pass validation would run
    # the prefill kernels instead.
    env = os.environ | setting.variables | {"POC_DECODE_VALIDATION": "stepwise"}
    with launch.serving([*command, *flags.words(setting.flags)], env, log) as server:
        await server.wait_until_up(start_timeout, "--start-timeout")
        yield PocClient(server.url, server.api_key)


async def nonces_per_minute(
    client: PocClient, challenge: Challenge, seconds: float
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
