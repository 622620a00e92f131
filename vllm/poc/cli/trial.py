"""Start a server as the node manager would, for the tuner to measure."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from vllm.fork.commands import launch
from vllm.poc.cli import flags
from vllm.poc.cli.candidates import Setting
from vllm.poc.cli.client import PocClient


@asynccontextmanager
async def serving(
    model: str, setting: Setting, log: Path, start_timeout: float, window: float
) -> AsyncIterator[PocClient]:
    command = [sys.executable, "-m", "vllm.poc.mlnode", f"--model={model}"]
    own = {
        # The trial must test the decode kernels that mine. One-pass validation would
        # run the prefill kernels instead.
        "POC_DECODE_VALIDATION": "stepwise",
        "POC_WINDOW": str(window),
        "POC_CALLBACK_ALLOWED_HOSTS": "127.0.0.1",
    }
    env = os.environ | setting.variables | own
    with launch.serving([*command, *flags.words(setting.flags)], env, log) as server:
        await server.wait_until_up(start_timeout, "--start-timeout")
        yield PocClient(server.url, server.api_key)
