"""The precision in which artifacts are computed, as far as a command can learn it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vllm.fork.commands.report import CommandError
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.recording import Dtype

_SPELLINGS: dict[str, Dtype] = {
    "float": "float32",
    "float32": "float32",
    "bfloat16": "bfloat16",
    "half": "float16",
    "float16": "float16",
}


def of_settings(settings: Mapping[str, Any], is_cpu: bool) -> Dtype:
    if settings.get("quantization") or settings.get("kv_cache_dtype", "auto") != "auto":
        return "quantised"
    # With "auto", vLLM narrows even a float32 checkpoint on a GPU.
    return _SPELLINGS.get(settings.get("dtype", "")) or (
        "float32" if is_cpu else "16-bit"
    )


async def of_server(client: PocClient) -> Dtype | None:
    """None behind a node manager and on the network's engine, which do not tell."""
    with suppress(CommandError):
        if launch := await client.launch():
            return of_settings(launch["settings"], launch["device"] == "cpu")
    return None
