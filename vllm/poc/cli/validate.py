"""`vllm poc validate`: have a server judge a file of artifacts, as for the network."""

import asyncio
import random
import secrets
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from vllm.fork.commands.client import Reply
from vllm.fork.commands.report import CommandError, Report, progress, tell
from vllm.poc.cli import dtypes, verdicts
from vllm.poc.cli.choice import choose
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.reading import read_whole
from vllm.poc.cli.recording import Challenge, Recording
from vllm.poc.validation import StatTest, distances

_SEED_BITS = 48  # Too many to guess, and few enough for any reader of JSON.
_UNSTATED_RNG = (
    "the file does not state poc_stronger_rng, and its mismatches are right with it. "
    "Give --stronger-rng if the round used it, or else --no-stronger-rng"
)


def _sample(recording: Recording, size: int | None, seed: int) -> list[int]:
    nonces = sorted(recording.answers)
    if size is None or size >= len(nonces):
        return nonces
    return sorted(random.Random(seed).sample(nonces, size))


def _merge(replies: list[Reply], test: StatTest) -> dict[str, Any]:
    """The verdict that one job with all the nonces would get."""

    def joined(key: str) -> list[Any]:
        return [item for reply in replies for item in reply.get(key) or ()]

    n_total = sum(reply["n_total"] for reply in replies)
    n_mismatch = sum(reply["n_mismatch"] for reply in replies)
    if n_total <= 0:
        raise CommandError("the server could compute none of the nonces")
    p_value = verdicts.p_value(n_mismatch, n_total, test)
    excluded, per_nonce = joined("excluded_nonces"), joined("per_nonce")
    return {
        "n_total": n_total,
        "n_mismatch": n_mismatch,
        "mismatch_nonces": joined("mismatch_nonces"),
        "p_value": p_value,
        "fraud_detected": p_value < test.fraud_threshold,
        "n_excluded": len(excluded),
        "excluded_nonces": excluded,
    } | ({"per_nonce": per_nonce} if per_nonce else {})


async def judge(
    client: PocClient, recording: Recording, nonces: list[int], test: StatTest
) -> list[Reply]:
    replies = []
    with progress("validating", len(nonces)) as bar:
        for job in client.in_jobs(nonces):
            answers = {nonce: recording.answers[nonce] for nonce in job}
            replies.append(await client.validate(recording.challenge, answers, test))
            bar.update(len(job))
    return replies


async def _judge_again(
    client: PocClient, recording: Recording, strict: dict[str, Any], test: StatTest
) -> dict[str, Any]:
    """The verdict of a more lenient test, which only the mismatches can fail."""
    matched = {
        "n_total": strict["n_total"] - strict["n_mismatch"],
        "n_mismatch": 0,
        "excluded_nonces": strict["excluded_nonces"],
    }
    replies = await judge(client, recording, strict["mismatch_nonces"], test)
    margins = {key: strict[key] for key in strict.keys() & {"per_nonce"}}
    return _merge([matched, *replies], test) | margins


async def _fits_stronger_rng(
    client: PocClient, recording: Recording, nonces: list[int], test: StatTest
) -> bool:
    """A callback does not say which generator its round used."""
    challenge = recording.challenge
    if challenge.decode or challenge.poc_stronger_rng is not None:
        return False
    other = replace(recording, challenge=replace(challenge, poc_stronger_rng=True))
    # A few nonces settle it for most forgeries.
    few = await judge(client, other, nonces[: verdicts.NUM_SHOWN], test)
    if sum(2 * reply["n_mismatch"] - reply["n_total"] for reply in few) >= 0:
        return False
    return not _merge(await judge(client, other, nonces, test), test)["fraud_detected"]


async def _distances(
    client: PocClient, recording: Recording, nonces: list[int]
) -> dict[int, float | None]:
    """The server reports no distances, so these nonces are computed again for them."""
    if not (nonces := [nonce for nonce in nonces if nonce >= 0]):
        return {}
    answers, _ = await client.generate(recording.challenge, nonces)
    ours = replace(recording, answers=answers).vectors(answers)
    found = distances(ours, recording.vectors(answers))
    return {
        nonce: float(distance) if np.isfinite(distance) else None
        for nonce, distance in zip(answers, found, strict=True)
    }


def _with_figures(nonces: list[int], figures: dict[int, float | None]) -> list[str]:
    texts = {
        nonce: f"{nonce} ({'malformed' if figure is None else f'{figure:.3g}'})"
        for nonce, figure in figures.items()
    }
    return [texts.get(nonce, str(nonce)) for nonce in nonces]


async def _validate(args: Namespace, recording: Recording) -> Report:
    seed = secrets.randbits(_SEED_BITS) if args.seed is None else args.seed
    nonces = _sample(recording, args.sample, seed)
    client = await PocClient.connect(args.url, args.api_key)
    challenge = await client.with_model(recording.challenge)
    if recording.challenge.model is None:
        tell("note", f"{recording.name} names no model; the server's is assumed")
    recording = replace(recording, challenge=challenge)
    # The server refuses a name that is not its own, so a prover cannot pick one.
    models = await client.names_of(challenge.model)
    dtype = await dtypes.of_server(client)
    choice = choose(args, challenge.decode, models, dtype, recording.dtype)
    replies = await judge(client, recording, nonces, choice.strict)
    strict = lenient = _merge(replies, choice.strict)
    if strict["fraud_detected"] and not choice.is_known:
        lenient = await _judge_again(client, recording, strict, choice.lenient)
    test, verdict = verdicts.settle(choice, strict, lenient, recording)
    if verdict["fraud_detected"] and await _fits_stronger_rng(
        client, recording, verdict["mismatch_nonces"], test
    ):
        verdict = verdicts.withheld(verdict, _UNSTATED_RNG)
    shown = verdict["mismatch_nonces"][: verdicts.NUM_SHOWN]
    if challenge.decode:
        per_nonce = verdict.get("per_nonce", ())
        figures = {row["nonce"]: row["mismatch_margin_max"] for row in per_nonce}
    else:
        figures = await _distances(client, recording, shown)

    is_sample = len(nonces) < len(recording.answers)
    fields = {
        "file": recording.name,
        **challenge.stated(),
        "n_artifacts": len(recording.answers),
        "seed": seed if is_sample else None,
        **vars(test),
        "test": choice.describe(test),
        **verdict,
    }
    checked = f"{len(nonces):,} of {len(recording.answers):,} artifacts"
    checked += f", sampled with seed {seed}" if is_sample else ""
    rows = [("challenge", str(challenge)), ("checked", checked)]
    rows.append(("test", choice.describe(test)))
    if challenge.decode:
        fields["margins"] = verdicts.summary(np.array([*figures.values()], float))
        rows.append(("largest margins", verdicts.summary_text(fields["margins"])))
    else:
        fields["mismatch_distances"] = figures
    rows += verdicts.verdict_rows(verdict, test, _with_figures(shown, figures))
    return Report(fields, rows, verdicts.exit_of(verdict))


def run(args: Namespace) -> Report:
    recording = read_whole(args.file, Challenge.of(args))
    return asyncio.run(_validate(args, recording))
