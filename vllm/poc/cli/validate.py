"""`vllm poc validate`: have a server judge a file of artifacts, as for the network."""

import asyncio
import random
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from vllm.poc.cli import verdicts
from vllm.poc.cli.client import Client, Reply, connect
from vllm.poc.cli.reading import read_whole
from vllm.poc.cli.recording import Challenge, Recording
from vllm.poc.cli.report import CommandError, Report, progress, tell
from vllm.poc.validation import StatTest, distances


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


async def _distances(
    client: Client, recording: Recording, nonces: list[int]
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
    nonces = _sample(recording, args.sample, args.seed)
    async with connect(args.url, args.api_key) as client:
        challenge = await client.with_model(recording.challenge)
        if recording.challenge.model is None:
            tell("note", f"{recording.name} names no model; the server's is assumed")
        recording = replace(recording, challenge=challenge)
        test = verdicts.stat_test(args, [recording])
        replies = []
        with progress("validating", len(nonces)) as bar:
            for job in client.in_jobs(nonces):
                answers = {nonce: recording.answers[nonce] for nonce in job}
                replies.append(await client.validate(challenge, answers, test))
                bar.update(len(job))
        verdict = _merge(replies, test)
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
        "seed": args.seed if is_sample else None,
        **vars(test),
        **verdict,
    }
    checked = f"{len(nonces):,} of {len(recording.answers):,} artifacts"
    checked += f", sampled with seed {args.seed}" if is_sample else ""
    rows = [("challenge", str(challenge)), ("checked", checked)]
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
