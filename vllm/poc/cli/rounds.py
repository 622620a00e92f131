"""Run a round on a server that others may use too."""

import asyncio
import json
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

from yarl import URL

from vllm.fork.commands.client import Refused, Reply
from vllm.fork.commands.report import CommandError, tell
from vllm.fork.commands.wills import if_killed
from vllm.poc.cli.client import POW, PocClient
from vllm.poc.cli.receiver import receiving
from vllm.poc.cli.recording import Answers

POLL_SECONDS = 0.2
SILENCE_SECONDS = 30
LAST_CALLBACK_SECONDS = 15
ORPHAN_VARIABLE = "ORPHANED_POC_ROUND"
_STOP_ATTEMPTS = 3
_UNREACHABLE = (
    "the server cannot reach this command, or calls back too rarely; see --listen, "
    "--callback-url and --no-round"
)


def aborts_chat(launch: Reply) -> bool:
    return launch["profile"] or launch["settings"].get("poc_priority") == "poc"


class Round:
    """Whoever calls `start` must call `finish`, even if `start` fails."""

    def __init__(
        self,
        client: PocClient,
        body: dict[str, Any],
        received: Answers,
        tag: int | None = None,
    ) -> None:
        self._client = client
        self._received = received
        # /stop would end another client's round too, so this one needs a tag. A random
        # block height serves: it changes no artifact, and /status echoes it.
        self._tag = secrets.randbits(31) if tag is None else tag
        self._body = body | {"block_height": self._tag}
        self._may_be_running = False
        self.num_mined = 0
        self.nonces_per_second = 0.0
        self.awaits_the_rest = True
        """Whether what is undelivered at the stop must still arrive."""

    def tied(self) -> AbstractContextManager[None]:
        """Inside this block, the round is stopped even if this process is killed."""
        # A variable keeps the key out of `ps`.
        told = [str(self._client.url), self._client.api_key, self._tag]
        env = os.environ | {ORPHAN_VARIABLE: json.dumps(told)}
        return if_killed([sys.executable, "-P", "-m", "vllm.poc.cli.orphans"], env)

    async def start(self) -> None:
        if await self._client.metric("vllm:poc_queued_nonces"):
            raise CommandError(
                f"{self._client.name} has unfinished jobs, which ending a round would "
                "cancel; wait for them, or give --no-round"
            )
        self._may_be_running = True  # Set first, in case the reply is lost.
        try:
            await self._client.submit("init/generate", self._body, needs="status")
        except Refused as error:
            # A proxy's 5xx does not say what the server did.
            self._may_be_running = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
            # Jobs can run beside a round and on perturbed weights, so suggest them.
            # Only a conflict over `params`, whose detail is an object, would refuse
            # jobs too.
            is_about_params = isinstance(error.reply.get("detail"), dict)
            if error.status == HTTPStatus.CONFLICT and not is_about_params:
                raise CommandError(f"{error} (--no-round mines with jobs)") from None
            raise

    async def _is_running(self) -> bool:
        status = await self._client.status()
        tag = (status.get("config") or {}).get("block_height")
        if tag is None and status["status"] == "GENERATING":
            raise CommandError(f"{self._client.name} does not say whose round it runs")
        if tag != self._tag:
            self._may_be_running = False
            return False
        self.num_mined = status["stats"]["total_processed"]
        self.nonces_per_second = status["stats"]["nonces_per_second"]
        return True

    async def watch(self, count: int | None, on_progress: Callable[[], None]) -> None:
        """Return once `count` nonces are mined."""
        heard_at, num_heard = time.monotonic(), 0
        while await self._is_running():
            on_progress()
            if count is not None and self.num_mined >= count:
                return
            if len(self._received) > num_heard or num_heard >= self.num_mined:
                heard_at, num_heard = time.monotonic(), len(self._received)
            elif time.monotonic() - heard_at > SILENCE_SECONDS:
                raise CommandError(
                    f"no callback came for {SILENCE_SECONDS} s: {_UNREACHABLE}"
                )
            await asyncio.sleep(POLL_SECONDS)
        raise CommandError(
            "the round ended early: someone stopped it, or it failed and the server's "
            "log says why"
        )

    async def _stop(self) -> None:
        for attempts_left in reversed(range(_STOP_ATTEMPTS)):
            try:
                if self._may_be_running and await self._is_running():
                    await self._client.call(f"{POW}/stop", {}, needs="status")
                return
            except CommandError as error:
                if not attempts_left:
                    raise CommandError(
                        f"the round may still be running, and POST {POW}/stop ends "
                        f"it: {error}"
                    ) from None
                await asyncio.sleep(POLL_SECONDS)

    async def stop_if_ours(self) -> None:
        """For a round that another process started with this tag."""
        self._may_be_running = True
        await self._stop()

    async def finish(self) -> None:
        """Stop the round, and wait for the callback that follows its end."""
        await self._stop()
        num_due = self.num_mined if self.awaits_the_rest else 0
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CALLBACK_SECONDS):
                while len(self._received) < num_due:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS / 10)
        # Wait for the nonces that were mined since the last /status.
        await asyncio.sleep(POLL_SECONDS)
        if len(self._received) < num_due:
            raise CommandError(
                f"only {len(self._received)} of {self.num_mined} artifacts arrived: "
                f"{_UNREACHABLE}"
            )


@asynccontextmanager
async def running(
    client: PocClient,
    body: dict[str, Any],
    answers: Answers,
    listen: URL | None,
    seen_as: URL | None,
) -> AsyncIterator[Round]:
    """A round whose artifacts have all been added to `answers` by the block's end."""
    decode = bool(body["params"].get("decode"))
    async with receiving(answers, decode, listen, seen_as) as url:
        round_ = Round(client, body | {"url": str(url)}, answers)
        with round_.tied():
            try:
                await round_.start()
                yield round_
            except BaseException:
                try:
                    await round_.finish()
                except CommandError as second:  # It must not hide the first.
                    tell("error", str(second))
                raise
            await round_.finish()
