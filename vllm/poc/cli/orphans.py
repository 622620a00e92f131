"""Stop the round of a `mine` that was killed. `rounds.py` has this module run then."""

import asyncio
import json
import os

from yarl import URL

from vllm.poc.cli.client import PocClient
from vllm.poc.cli.rounds import ORPHAN_VARIABLE, Round


async def _stop(url: str, api_key: str | None, tag: int) -> None:
    client = PocClient(URL(url), api_key)
    await Round(client, {}, {}, tag).stop_if_ours()


if __name__ == "__main__":
    asyncio.run(_stop(*json.loads(os.environ[ORPHAN_VARIABLE])))
