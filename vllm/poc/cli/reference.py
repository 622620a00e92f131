"""How a server stands against a reference: a file of artifacts that the host trusts."""

from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vllm.fork.commands.report import CommandError, progress
from vllm.poc.cli import networks, verdicts
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.reading import read_whole
from vllm.poc.cli.recording import Challenge, Recording
from vllm.poc.validation import StatTest, distances, p_value

# The first job should fill a GPU's step, since large batches can run other kernels.
_FIRST_JOB_NONCES = 64


def read(path: Path, args: Namespace) -> Recording:
    recording = read_whole(path, Challenge.of(args))
    if not recording.challenge.decode and (args.decode or args.max_tokens):
        raise CommandError(f"{path} is for the prefill scheme, not for --decode")
    if min(recording.answers) < 0:
        raise CommandError(f"{path} has a negative nonce, which no host mines")
    return recording


def figures(recording: Recording) -> dict[str, float]:
    """What the file states of its test, which a host that trusts it may use."""
    if recording.stat_test is not None:
        return vars(recording.stat_test)
    threshold = recording.dist_threshold
    return {} if threshold is None else {"dist_threshold": threshold}


@dataclass(frozen=True)
class Standing:
    """A server's result against a reference.

    Its share of mismatches is judged as if in a sample of the network's size, whatever
    the size of the file.
    """

    gaps: np.ndarray
    """A distance, or a largest margin, for each nonce that the server computed."""
    n_excluded: int
    quantity: str
    test: StatTest

    @property
    def n_mismatch(self) -> int:
        return int((~(self.gaps <= self.test.dist_threshold)).sum())

    @property
    def _share(self) -> float:
        return self.n_mismatch / len(self.gaps)

    @property
    def _cutoff(self) -> int:
        return verdicts.fraud_cutoff(networks.SAMPLE_SIZE, self.test)

    @property
    def _fraud_share(self) -> float:
        return self._cutoff / networks.SAMPLE_SIZE

    @property
    def passed(self) -> bool:
        return not self.n_excluded and self._share < self._fraud_share

    @property
    def lowest_threshold(self) -> float | None:
        """The lowest threshold that passes; None if too many artifacts are broken."""
        num_allowed = -(-self._cutoff * len(self.gaps) // networks.SAMPLE_SIZE) - 1
        gap = np.sort(self.gaps)[max(len(self.gaps) - 1 - num_allowed, 0)]
        return float(gap) if np.isfinite(gap) else None

    @property
    def fraud_chance(self) -> float:
        return float(p_value(self._cutoff, networks.SAMPLE_SIZE, self._share))

    def fields(self) -> dict[str, Any]:
        return {
            "n_total": len(self.gaps),
            "n_mismatch": self.n_mismatch,
            "n_excluded": self.n_excluded,
            f"{self.quantity}s": verdicts.summary(self.gaps),
            "lowest_passing_threshold": self.lowest_threshold,
            "fraud_chance": self.fraud_chance,
        }

    def evidence(self) -> str:
        lost = f"; {self.n_excluded} gave no finite result" if self.n_excluded else ""
        return (
            f"{self.n_mismatch:,} of {len(self.gaps):,} ({self._share:.1%}) beyond "
            f"{self.test.dist_threshold:g}, and fraud begins at "
            f"{self._fraud_share:.1%}{lost}"
        )

    def room(self) -> str:
        odds = (
            f"a sample of {networks.SAMPLE_SIZE} is voted fraud with chance "
            f"{self.fraud_chance:.2g}"
        )
        if (lowest := self.lowest_threshold) is None:
            return f"none, as too many artifacts are malformed; {odds}"
        left = self.test.dist_threshold - lowest
        return (
            f"{f'{left:.3g}' if left >= 0 else 'none'}, as a threshold of {lowest:.3g} "
            f"or more would pass; {odds}"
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


async def stand(client: PocClient, recording: Recording, test: StatTest) -> Standing:
    gaps: list[float] = []
    with progress("reference", len(recording.answers)) as bar:
        for job in client.in_jobs(sorted(recording.answers), _FIRST_JOB_NONCES):
            gaps += await _gaps(client, recording, test, job)
            bar.update(len(job))
    if not gaps:
        raise CommandError("the model gave no finite result for any of the nonces")
    quantity = "margin" if recording.challenge.decode else "distance"
    return Standing(np.array(gaps), len(recording.answers) - len(gaps), quantity, test)
