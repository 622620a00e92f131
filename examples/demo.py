"""Start a server, mine, validate honest and forged artifacts, chat, and stop.

python examples/demo.py vllm serve MODEL --enable-poc
"""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

from vllm.fork.commands import launch
from vllm.fork.commands.client import WORK_SECONDS, Client
from vllm.fork.commands.report import CommandError

POW = "/api/v1/pow"
NUM_NONCES = 12
# The network's strictest threshold, which leaves room for 16-bit rounding.
STAT_TEST = {"dist_threshold": 0.2, "p_mismatch": 0.1}


async def mine_and_chat(client: Client, work: dict) -> list[dict]:
    """Run a round, receive its callbacks, and ask a question meanwhile."""
    mined: dict[int, dict] = {}

    async def on_generated(request: web.Request) -> web.Response:
        mined.update((a["nonce"], a) for a in (await request.json())["artifacts"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/generated", on_generated)
    receiver, port = web.AppRunner(app), launch.free_port()
    await receiver.setup()
    await web.TCPSite(receiver, "127.0.0.1", port).start()
    try:
        round_ = work | {"url": f"http://127.0.0.1:{port}"}
        await client.call(f"{POW}/init/generate", round_, needs="status")
        question = "What is the capital of France?"
        chat = {"messages": [{"role": "user", "content": question}], "temperature": 0}
        reply = await client.call(
            "/v1/chat/completions",
            chat | {"max_tokens": 32},
            needs="choices",
            seconds=WORK_SECONDS,
        )
        answer = reply["choices"][0]["message"]["content"]
        print(f"Chat while mining: {question} -> {answer!r}")
        while True:
            stats = (await client.call(f"{POW}/status", needs="stats"))["stats"]
            if stats is None:
                raise CommandError("the round ended by itself")
            if len(mined) >= NUM_NONCES:
                break
            await asyncio.sleep(1)
        await client.call(f"{POW}/stop", {}, needs="status")
    finally:
        await receiver.cleanup()
    rate = 60 * stats["nonces_per_second"]
    print(
        f"Mined {len(mined)} nonces at {rate:.0f} a minute, such as {mined[min(mined)]}"
    )
    return list(mined.values())[:NUM_NONCES]


async def demonstrate(server: launch.Server) -> None:
    client = Client(server.url, server.api_key)
    start = time.monotonic()
    await server.wait_until_up()
    model = (await client.call("/v1/models", needs="data"))["data"][0]["id"]
    print(f"Serving {model} after {time.monotonic() - start:.0f} s")
    work = {
        "block_hash": "demo-block",
        "block_height": 1,
        "public_key": "honest-host",
        "node_id": 0,
        "node_count": 1,
        "params": {"model": model, "seq_len": 64},
    }
    artifacts = await mine_and_chat(client, work)
    job = work | {
        "nonces": [artifact["nonce"] for artifact in artifacts],
        "validation": {"artifacts": artifacts},
        "stat_test": STAT_TEST,
        "wait": True,
    }
    for title, key, is_fraud in [
        ("Honest artifacts", "honest-host", False),
        ("Forged artifacts (another host claims them)", "copycat", True),
    ]:
        verdict = await client.call(
            f"{POW}/generate",
            job | {"public_key": key},
            needs="n_total",
            seconds=WORK_SECONDS,
        )
        print(
            f"{title}: {verdict['n_mismatch']} of {verdict['n_total']} mismatch, "
            f"p = {verdict['p_value']:.2g}, fraud: {verdict['fraud_detected']}"
        )
        if verdict["fraud_detected"] != is_fraud:
            raise CommandError("that verdict is wrong")


def main(command: list[str]) -> None:
    if not command:
        sys.exit(__doc__)
    print("Starting the server; its first start downloads the model.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        try:
            with launch.serving(command, os.environ, log) as server:
                asyncio.run(demonstrate(server))
        except CommandError as error:
            tail = log.read_text(errors="replace")[-4000:]
            sys.exit(f"{tail}\nThe demo failed: {error}")
    print("Stopped the server.")


if __name__ == "__main__":
    main(sys.argv[1:])
