"""How a server stands against a reference: a file of artifacts that the host trusts."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vllm.fork.commands.report import CommandError, progress
from vllm.poc.cli import verdicts
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.fitness import CONFIDENCE, Fitness
from vllm.poc.cli.reading import read_whole
from vllm.poc.cli.recording import Challenge, Recording
from vllm.poc.validation import StatTest, distances

# The first job should fill a GPU's step, since large batches can run other kernels.
_FIRST_JOB_NONCES = 64


def read(path: Path, args: Namespace) -> Recording:
    recording = read_whole(path, Challenge.of(args))
    if not recording.challenge.decode and (args.decode or args.max_tokens):
        raise CommandError(f"{path} is for the prefill scheme, not for --decode")
    if min(recording.answers) < 0:
        raise CommandError(f"{path} has a negative nonce, which no host mines")
    return recording


@dataclass(frozen=True)
class Standing:
    """A server's result against a reference."""

    gaps: np.ndarray
    """A distance, or a largest margin, for each nonce that the server computed."""
    n_excluded: int
    quantity: str
    fitness: Fitness

    @property
    def passed(self) -> bool | None:
        """A server that cannot compute some nonces would abstain from its votes."""
        return False if self.n_excluded else self.fitness.passed

    @property
    def lowest_threshold(self) -> float | None:
        """The lowest that passes; None if the sound artifacts are too few for any."""
        if (num_allowed := self.fitness.most_mismatches) < 0:
            return None
        gap = np.sort(self.gaps)[max(len(self.gaps) - 1 - num_allowed, 0)]
        return float(gap) if np.isfinite(gap) else None

    def fields(self) -> dict[str, Any]:
        return {
            "n_total": len(self.gaps),
            "n_mismatch": self.fitness.n_mismatch,
            "n_excluded": self.n_excluded,
            f"{self.quantity}s": verdicts.summary(self.gaps),
            "lowest_passing_threshold": self.lowest_threshold,
            "fraud_chance": self.fitness.chance,
            "highest_fraud_chance": self.fitness.highest_chance,
            "confidence": CONFIDENCE,
            "nonces_to_decide": self.fitness.num_to_decide,
        }

    def evidence(self) -> str:
        lost = f"; {self.n_excluded} gave no finite result" if self.n_excluded else ""
        return f"{self.fitness}{lost}"

    def room(self) -> str:
        if (lowest := self.lowest_threshold) is None:
            return "unknown, as the reference has too few sound artifacts"
        left = self.fitness.test.dist_threshold - lowest
        return (
            f"{f'{left:.3g}' if left >= 0 else 'none'}, as a threshold of {lowest:.3g} "
            "or more would pass"
        )


async def _gaps(
    client: PocClient, recording: Recording, test: StatTest, nonces: list[int]
) -> list[float]:
    challenge = recording.challenge
    if challenge.decode:
        claimed = {nonce: recording.answers[nonce] for nonce in nonces}
        reply = await client.validate(challenge, claimed, test)
        return [row["mismatch_margin_max"] for row in reply.get("per_nonce", ())]
    # The server's validation reports no distances, so they are measured here.
    answers, _ = await client.generate(challenge, nonces, 0)
    ours = replace(recording, answers=answers).vectors(answers)
    return distances(ours, recording.vectors(answers)).tolist()


async def stand(
    client: PocClient, recording: Recording, test: StatTest, max_chance: float
) -> Standing:
    gaps: list[float] = []
    with progress("reference", len(recording.answers)) as bar:
        for job in client.in_jobs(sorted(recording.answers), _FIRST_JOB_NONCES):
            gaps += await _gaps(client, recording, test, job)
            bar.update(len(job))
    if not gaps:
        raise CommandError("the model gave no finite result for any of the nonces")
    quantity = "margin" if recording.challenge.decode else "distance"
    n_mismatch = sum(not gap <= test.dist_threshold for gap in gaps)
    fitness = Fitness(n_mismatch, len(gaps), test, max_chance)
    return Standing(
        np.array(gaps), len(recording.answers) - len(gaps), quantity, fitness
    )
