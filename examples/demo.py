"""Start a server, mine, validate honest and forged artifacts, chat, and stop.

python examples/demo.py vllm serve MODEL --enable-poc
"""

import asyncio
import ctypes
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

POW = "/api/v1/pow"
NUM_NONCES = 12
PDEATHSIG = 1
# The network's strictest threshold, which leaves room for 16-bit rounding.
STAT_TEST = {"dist_threshold": 0.2, "p_mismatch": 0.1}


class DemoFailed(Exception):
    pass


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


async def call(http: aiohttp.ClientSession, path: str, body: Any = None) -> Any:
    async with http.request(
        "GET" if body is None else "POST", path, json=body
    ) as reply:
        if reply.status != 200:
            raise DemoFailed(f"{path} answered {reply.status}: {await reply.text()}")
        return await reply.json()


async def served_model(http: aiohttp.ClientSession, server: subprocess.Popen) -> str:
    while server.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            return (await call(http, "/v1/models"))["data"][0]["id"]
        await asyncio.sleep(1)
    raise DemoFailed("the server exited while starting")


async def mine_and_chat(http: aiohttp.ClientSession, work: dict) -> list[dict]:
    """Run a round, receive its callbacks, and ask a question meanwhile."""
    mined: dict[int, dict] = {}

    async def on_generated(request: web.Request) -> web.Response:
        mined.update((a["nonce"], a) for a in (await request.json())["artifacts"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/generated", on_generated)
    receiver, port = web.AppRunner(app), free_port()
    await receiver.setup()
    await web.TCPSite(receiver, "127.0.0.1", port).start()
    try:
        await call(
            http, f"{POW}/init/generate", work | {"url": f"http://127.0.0.1:{port}"}
        )
        question = "What is the capital of France?"
        chat = {"messages": [{"role": "user", "content": question}], "temperature": 0}
        reply = await call(http, "/v1/chat/completions", chat | {"max_tokens": 32})
        answer = reply["choices"][0]["message"]["content"]
        print(f"Chat while mining: {question} -> {answer!r}")
        while True:
            stats = (await call(http, f"{POW}/status"))["stats"]
            if stats is None:
                raise DemoFailed("the round ended by itself")
            if len(mined) >= NUM_NONCES:
                break
            await asyncio.sleep(1)
        await call(http, f"{POW}/stop", {})
    finally:
        await receiver.cleanup()
    rate = 60 * stats["nonces_per_second"]
    print(
        f"Mined {len(mined)} nonces at {rate:.0f} a minute, such as {mined[min(mined)]}"
    )
    return list(mined.values())[:NUM_NONCES]


async def demonstrate(port: int, server: subprocess.Popen) -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        start = time.monotonic()
        model = await served_model(http, server)
        print(f"Serving {model} after {time.monotonic() - start:.0f} s")
        work = {
            "block_hash": "demo-block",
            "block_height": 1,
            "public_key": "honest-host",
            "node_id": 0,
            "node_count": 1,
            "params": {"model": model, "seq_len": 64},
        }
        artifacts = await mine_and_chat(http, work)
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
            verdict = await call(http, f"{POW}/generate", job | {"public_key": key})
            print(
                f"{title}: {verdict['n_mismatch']} of {verdict['n_total']} mismatch, "
                f"p = {verdict['p_value']:.2g}, fraud: {verdict['fraud_detected']}"
            )
            if verdict["fraud_detected"] != is_fraud:
                raise DemoFailed("that verdict is wrong")


def main(command: list[str]) -> None:
    if not command:
        sys.exit(__doc__)
    port = free_port()
    print("Starting the server; its first start downloads the model.", flush=True)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"],
            stdout=log,
            stderr=log,
            # The server must stop even if this script is killed.
            preexec_fn=lambda: ctypes.CDLL(None).prctl(PDEATHSIG, signal.SIGTERM),
        )
        try:
            asyncio.run(demonstrate(port, server))
        except (DemoFailed, aiohttp.ClientError) as error:
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\nThe demo failed: {error}")
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()
    print("Stopped the server.")


if __name__ == "__main__":
    main(sys.argv[1:])
