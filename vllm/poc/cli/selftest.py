"""`vllm poc selftest`: check that a running server mines and validates correctly.

It starts a round only where that can harm no other client, or if it is told to.
"""

import asyncio
import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from vllm.fork.commands.client import WORK_SECONDS
from vllm.fork.commands.report import CommandError, Report, progress, tell
from vllm.poc import artifacts
from vllm.poc.cli import dtypes, paid_path, preflight, reference, verdicts
from vllm.poc.cli.checks import Check, all_pass, concluded, rows_of
from vllm.poc.cli.choice import against_reference, choose
from vllm.poc.cli.client import CLEAR_GAIN, MAX_JOB_NONCES, PocClient
from vllm.poc.cli.recording import Answers, Challenge, Recording, shifted
from vllm.poc.validation import StatTest, distances

_PROMPT = "The lighthouse keeper opened the log book, dipped her pen and wrote:"
_CHAT_TOKENS = 24
_CHATS_BESIDE_NONCES = 3
_FIRST_OPEN_BATCH = 4
_STEPS_METRIC = "vllm:poc_steps_total"


class SelfTest:
    def __init__(
        self, client: PocClient, challenge: Challenge, test: StatTest, count: int
    ) -> None:
        self._client = client
        self._challenge = challenge
        self._test = test
        self._nonces = range(count)
        self._chats: list[Any] = []
        self._reference: Answers = {}
        self._ignores_batch_size = client.is_manager

    async def _generate(self, nonces: range, batch_size: int) -> Answers:
        """Where a server ignores `batch_size`, only a job's size limits a batch."""
        size = (self._ignores_batch_size and batch_size) or len(nonces)
        answers: Answers = {}
        for start in range(0, len(nonces), size):
            job = nonces[start : start + size]
            found, _ = await self._client.generate(self._challenge, job, batch_size)
            answers |= found
        return answers

    async def _mine(self, batch_size: int) -> Answers:
        answers = await self._generate(self._nonces, batch_size)
        if missing := len(self._nonces) - len(answers):
            raise CommandError(
                f"the model gave no finite result for {missing} of "
                f"{len(self._nonces)} nonces"
            )
        return answers

    async def _chat(self) -> Any:
        body = {
            "model": self._challenge.model,
            "prompt": _PROMPT,
            "max_tokens": _CHAT_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        client = self._client
        call = client.call_if_served if client.is_manager else client.call
        reply = await call(
            "/v1/completions", body, needs="choices", seconds=WORK_SECONDS
        )
        if reply is None:
            return None
        return reply["choices"][0].get("token_ids") or reply["choices"][0]["text"]

    @property
    def reaches_chat(self) -> bool:
        return None not in self._chats

    def _vectors(self, answers: Answers) -> np.ndarray:
        return Recording("", self._challenge, answers).vectors(answers)

    def _tolerates(self, n_mismatch: int) -> bool:
        # This is stricter than the binomial test, which a few nonces pass too easily.
        return n_mismatch <= self._test.p_mismatch * len(self._nonces)

    async def _agreement(self, answers: Answers) -> Check:
        if self._challenge.decode:
            reply = await self._client.validate(self._challenge, answers, self._test, 1)
            quantity = "margin"
            gaps = np.array([row["mismatch_margin_max"] for row in reply["per_nonce"]])
            n_mismatch = reply["n_mismatch"]
        else:
            quantity = "distance"
            gaps = distances(self._vectors(self._reference), self._vectors(answers))
            n_mismatch = int((~(gaps <= self._test.dist_threshold)).sum())
        n_same = sum(answers[n] == self._reference[n] for n in self._nonces)
        return Check(
            self._tolerates(n_mismatch),
            f"{n_same} of {len(answers)} identical, {n_mismatch} beyond "
            f"{self._test.dist_threshold:g}, largest {quantity} {gaps.max():.3g}",
        )

    async def prepare(self) -> None:
        if launch := await self._client.launch():
            self._ignores_batch_size = launch["profile"]
        # Chat runs twice, as a cached prefix may round differently from a computed one.
        self._chats = [await self._chat(), await self._chat()]
        self._reference = await self._mine(1)

    async def repeatability(self) -> Check:
        return await self._agreement(await self._mine(1))

    async def batch_independence(self) -> Check:
        return await self._agreement(await self._mine(0))

    async def forgery_caught(self) -> Check:
        nonce = self._nonces[len(self._nonces) // 2]
        if self._challenge.decode:
            forged = shifted(self._reference[nonce])
        else:
            [vector] = self._vectors({nonce: self._reference[nonce]})
            forged = artifacts.encode(nonce, -vector)["vector_b64"]
        one = await self._client.validate(
            self._challenge, self._reference | {nonce: forged}, self._test
        )
        is_caught = nonce in one["mismatch_nonces"]
        n_accused = one["n_mismatch"] - is_caught
        thief = replace(self._challenge, public_key=f"not {self._challenge.public_key}")
        stolen = await self._client.validate(thief, self._reference, self._test)
        return Check(
            is_caught and self._tolerates(n_accused) and stolen["fraud_detected"],
            f"one forged artifact {'caught' if is_caught else 'missed'}, with "
            f"{n_accused} honest ones accused; another key's artifacts "
            f"{'are' if stolen['fraud_detected'] else 'are not'} fraud",
        )

    async def chat_unchanged(self) -> Check:
        async def keep_chatting() -> list[Any]:
            return [await self._chat() for _ in range(_CHATS_BESIDE_NONCES)]

        answers, chats = await asyncio.gather(self._mine(0), keep_chatting())
        chats.append(await self._chat())
        n_same = sum(chat in self._chats for chat in chats)
        nonces = await self._agreement(answers)
        return Check(
            n_same == len(chats) and nonces.passed,
            f"{n_same} of {len(chats)} answers beside and after nonces are as before; "
            f"of those nonces, {nonces.evidence}",
        )

    async def rate(self, batch_size: int, seconds: float) -> dict[str, Any]:
        """Double a job until it takes half of `seconds` and fills the batch."""
        count, last_rate = batch_size or _FIRST_OPEN_BATCH, 0.0
        while True:
            steps = await self._client.metric(_STEPS_METRIC)
            start = time.perf_counter()
            await self._generate(range(count), batch_size)
            elapsed = time.perf_counter() - start
            # With batch size 0 the engine chooses, and its batch is known to be full
            # only when the rate stops rising.
            is_full = batch_size > 0 or count / elapsed < CLEAR_GAIN * last_rate
            is_last = count >= MAX_JOB_NONCES or elapsed > self._client.max_job_seconds
            if is_last or (is_full and elapsed >= seconds / 2):
                break
            count, last_rate = 2 * count, count / elapsed
        steps = await self._client.metric(_STEPS_METRIC) - steps
        tokens = (self._challenge.seq_len or 0) + (self._challenge.max_tokens or 0)
        return {
            "batch_size": batch_size,
            "nonces": count,
            "nonces_per_minute": 60 * count / elapsed,
            "tokens_per_step": count * tokens / steps if steps > 0 else None,
        }


def _rate_row(rate: dict[str, Any]) -> tuple[str, str]:
    text = f"{rate['nonces_per_minute']:,.0f} nonces a minute"
    if rate["tokens_per_step"] is not None:
        text += f", {rate['tokens_per_step']:,.1f} tokens a step"
    return f"batch size {rate['batch_size'] or '0 (most)'}", text


async def _run_stages(
    args: Namespace, subject: SelfTest
) -> tuple[dict[str, Check], list[dict[str, Any]]]:
    stages = [
        subject.repeatability,
        subject.batch_independence,
        subject.forgery_caught,
        subject.chat_unchanged,
    ]
    checks, rates = {}, []
    total = 1 + len(stages) + len(args.batch_sizes)
    with progress("self-test", total, unit=" stages") as bar:
        await subject.prepare()
        bar.update()
        if not subject.reaches_chat:
            stages.remove(subject.chat_unchanged)
            tell("note", "this port does not pass chat on, so chat is not checked")
        for stage in stages:
            checks[stage.__name__] = await stage()
            bar.update()
        for batch_size in args.batch_sizes:
            rates.append(await subject.rate(batch_size, args.duration))
            bar.update()
    return checks, rates


async def _check_server(
    args: Namespace, client: PocClient, trusted: Recording | None
) -> Report:
    if (await client.status())["status"] == "GENERATING":
        raise CommandError(
            f"{client.name} is mining a round, which a self-test would slow down"
        )
    challenge = await client.with_model(
        trusted.challenge if trusted else Challenge.of(args)
    )
    models = await client.names_of(challenge.model)
    dtype = await dtypes.of_server(client)
    if trusted:
        choice = against_reference(args, trusted, models, dtype)
    else:
        choice = choose(args, challenge.decode, models, dtype, dtype)
    test = choice.strict
    if verdicts.fraud_cutoff(args.count, test) > args.count:
        raise CommandError(
            f"under this test no forgery of {args.count} nonces is fraud; raise --count"
        )
    # Asked first, since the checks below would make the server look as if in service.
    obstacle = await paid_path.obstacle(args, client)
    before = preflight.Findings()
    if trusted:
        trusted = replace(trusted, challenge=challenge)
        before = await preflight.run(client, trusted, test, args.max_fraud_chance)
    checks = before.checks
    rates: list[dict[str, Any]] = []
    if before.may_go_on:
        subject = SelfTest(client, challenge, test, args.count)
        more, rates = await _run_stages(args, subject)
        checks = checks | more
        if obstacle is None:
            checks["round"] = await paid_path.check(args, client, challenge, test)

    fields = {
        **challenge.stated(),
        **vars(test),
        "test": choice.describe(test),
        "checks": {name: vars(check) for name, check in checks.items()},
        **before.fields,
        "rates": rates,
        "passed": all_pass([check.passed for check in checks.values()]),
    }
    rows = [("challenge", str(challenge)), ("test", choice.describe(test))]
    rows += rows_of(checks)
    if trusted and obstacle:
        rows.append(("round", f"not checked: {obstacle}"))
    return Report(fields, [*rows, *before.rows, *map(_rate_row, rates)])


async def _selftest(args: Namespace) -> Report:
    trusted = reference.read(args.reference, args) if args.reference else None
    urls = dict.fromkeys([args.url, *args.replicas])
    clients = [await PocClient.connect(url, args.api_key) for url in urls]
    first, *others = [await _check_server(args, each, trusted) for each in clients]
    fields, rows = first.fields, first.rows
    found = [report.fields["passed"] for report in (first, *others)]
    for client, report in zip(clients[1:], others, strict=True):
        fields.setdefault("replicas", []).append({"url": client.name} | report.fields)
        rows += [("replica", client.name), *report.rows]
    if trusted and (cards := await paid_path.cards(clients)):
        fields["checks"]["cards"] = vars(cards)
        rows += rows_of({"cards": cards})
        found.append(cards.passed)
    return concluded(fields, rows, found)


def run(args: Namespace) -> Report:
    return asyncio.run(_selftest(args))
