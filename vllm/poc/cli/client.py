"""A client of the PoC routes of a server, or of the node manager before it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from itertools import islice
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from vllm.fork.commands.client import WORK_SECONDS, Client, Refused, Reply
from vllm.fork.commands.report import CommandError
from vllm.poc.cli.recording import (
    DEFAULT_K_DIM,
    Answers,
    Challenge,
    answers_of,
    as_artifact,
)
from vllm.poc.validation import StatTest

POW = "/api/v1/pow"
MANAGER_POW = "/api/v1/inference/pow"
"""Where the network's node manager serves them. It passes each job to one replica."""
MAX_JOB_NONCES = 4096
CLEAR_GAIN = 1.3
"""A ratio of two rates that is more than noise."""
_FIRST_JOB_NONCES = 8
_SHORT_JOB_SECONDS = 2
# The node manager ends a call after 60 s, so a job that took this long must not be
# doubled in size.
_MANAGER_JOB_SECONDS = 20


def work(challenge: Challenge, batch_size: int | None) -> dict[str, Any]:
    """What the bodies of rounds and jobs have in common."""
    params = {
        "model": challenge.model,
        "seq_len": challenge.seq_len,
        "k_dim": challenge.k_dim or DEFAULT_K_DIM,
    }
    if challenge.decode:
        params |= {"decode": True, "max_tokens": challenge.max_tokens}
        # 0 lets the engine choose, as on the network. Decoding needs wide batches.
        batch_size = batch_size or 0
    body = {
        "block_hash": challenge.block_hash,
        "block_height": 0,
        "public_key": challenge.public_key,
        "node_id": 0,
        "node_count": 1,
        "params": params,
        "poc_stronger_rng": bool(challenge.poc_stronger_rng),
    }
    # The network's programs refuse a null.
    return body if batch_size is None else body | {"batch_size": batch_size}


class PocClient(Client):
    is_manager = False

    @classmethod
    async def connect(cls, url: URL, api_key: str | None) -> Self:
        """A client that has found out which of the two it talks to."""
        client = cls(url, api_key)
        try:
            await client.fetch(f"{MANAGER_POW}/status")
            client.is_manager = True
        except Refused as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED):
                raise
        return client

    @property
    def max_job_seconds(self) -> float:
        return _MANAGER_JOB_SECONDS if self.is_manager else math.inf

    def cause(self, path: str, status: int, reply: Reply) -> str | None:
        if status == HTTPStatus.NOT_FOUND and path.startswith(POW):
            return "it has no PoC routes; start it with --enable-poc"
        with suppress(LookupError, TypeError):
            if (detail := reply["detail"])["error"] == "params mismatch":
                cause = "; ".join(
                    f"it serves {name} {detail['deployed'][name]!r}, not "
                    f"{detail['requested'][name]!r}"
                    for name in detail["fields"]
                )
                hint = " (--model sets the name)" if "model" in detail["fields"] else ""
                return cause + hint
        return super().cause(path, status, reply)

    async def fetch(self, path: str, body: Any = None, seconds: float = 0) -> bytes:
        if self.is_manager:
            path = path.replace(POW, MANAGER_POW, 1)
        return await super().fetch(path, body, seconds)

    async def submit(
        self, route: str, body: dict[str, Any], *, needs: str, seconds: float = 0
    ) -> Reply:
        """Post a round or a job."""
        # In the prefill scheme only this fork takes 0. Others choose if none is given.
        is_open = body.get("batch_size") == 0 and not body["params"].get("decode")
        if is_open and (self.is_manager or "+poc." not in await self.version()):
            body = {key: value for key, value in body.items() if key != "batch_size"}
        call = partial(self.call, f"{POW}/{route}", needs=needs, seconds=seconds)
        try:
            return await call(body)
        except Refused as error:
            # The decode scheme does not use k_dim, but a server may insist on its own
            # value, so the call is repeated with that.
            match body["params"], error.reply.get("detail"):
                case {"decode": True}, {"fields": ["k_dim"], "deployed": {"k_dim": k}}:
                    return await call(body | {"params": body["params"] | {"k_dim": k}})
            raise

    async def launch(self) -> Reply | None:
        return await self.call_if_served("/v1/poc/launch", needs="settings")

    async def status(self) -> Reply:
        return await self.call(f"{POW}/status", needs="status")

    async def version(self) -> str:
        call = self.call_if_served if self.is_manager else self.call
        reply = await call(f"{POW}/versions", needs="vllm_version")
        return reply["vllm_version"] if reply else "behind a node manager"

    async def metric(self, name: str) -> float:
        """A metric's total, or 0 if the server does not show it."""
        try:
            text = (await self.fetch("/metrics")).decode()
            families = text_string_to_metric_families(text)
            return sum(s.value for f in families for s in f.samples if s.name == name)
        except (Refused, ValueError):
            return 0

    async def with_model(self, challenge: Challenge) -> Challenge:
        if challenge.model is not None:
            return challenge
        models = await self.call_if_served("/v1/models", needs="data")
        if not (models and models["data"]):
            raise CommandError(f"{self.name} lists no model; name it with --model")
        return replace(challenge, model=models["data"][0]["id"])

    async def names_of(self, model: str | None) -> list[str | None]:
        """A served name, and the checkpoint behind it if the server tells that."""
        with suppress(CommandError):
            served = (await self.call("/v1/models", needs="data"))["data"]
            return [*(m.get("root") for m in served if m["id"] == model), model]
        return [model]

    async def _job(self, body: dict[str, Any], needs: str) -> Reply:
        # A job with `wait` is cancelled when its connection closes, so none outlives
        # the command.
        body = body | {"wait": True}
        try:
            return await self.submit(
                "generate", body, needs=needs, seconds=WORK_SECONDS
            )
        except Refused as error:
            # The server fails a job in which no nonce was finite. But this job is only
            # a part of the command's work, so its nonces count as excluded.
            if error.reply.get("reason") != "not_finite":
                raise
        nothing = {"artifacts": [], "n_total": 0, "n_mismatch": 0, "per_nonce": []}
        return nothing | {"mismatch_nonces": [], "excluded_nonces": body["nonces"]}

    def in_jobs(
        self, nonces: Sequence[int], size: int = _FIRST_JOB_NONCES
    ) -> Iterator[list[int]]:
        return in_jobs(nonces, size, self.max_job_seconds)

    async def generate(
        self, challenge: Challenge, nonces: Sequence[int], batch_size: int | None = None
    ) -> tuple[Answers, Reply]:
        body = work(challenge, batch_size) | {"nonces": list(nonces)}
        reply = await self._job(body, "artifacts")
        return answers_of(reply["artifacts"], challenge.decode), reply

    async def validate(
        self,
        challenge: Challenge,
        answers: Answers,
        test: StatTest,
        batch_size: int | None = None,
    ) -> Reply:
        artifacts = [as_artifact(*item, challenge.decode) for item in answers.items()]
        body = work(challenge, batch_size) | {
            "nonces": list(answers),
            "validation": {"artifacts": artifacts},
            "stat_test": vars(test),
        }
        return await self._job(body, "n_mismatch")


def in_jobs(
    nonces: Sequence[int], size: int = _FIRST_JOB_NONCES, max_seconds: float = math.inf
) -> Iterator[list[int]]:
    """Cut `nonces` into jobs: small to show progress, growing while that is faster."""
    remaining, best_rate = iter(nonces), 0.0
    while job := list(islice(remaining, size)):
        start = time.perf_counter()
        yield job
        seconds = time.perf_counter() - start
        if seconds > max_seconds:
            continue
        if seconds < _SHORT_JOB_SECONDS or size / seconds > CLEAR_GAIN * best_rate:
            best_rate = max(best_rate, size / max(seconds, 1e-6))
            size = min(2 * size, MAX_JOB_NONCES)
