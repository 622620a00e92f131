"""Two recordings of one challenge, nonce by nonce."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vllm.fork.commands.report import CommandError, progress, tell
from vllm.poc.cli.reading import read
from vllm.poc.cli.recording import Challenge, Recording, flag
from vllm.poc.validation import distances

# Vectors for another block hash or key are about 1.4 apart. Those of another model, for
# the same challenge, are nearer.
_UNRELATED_MEDIAN = 1.2


def _check_alike(a: Recording, b: Recording, any_model: bool) -> None:
    if a.challenge.decode != b.challenge.decode:
        chains, vectors = (a, b) if a.challenge.decode else (b, a)
        raise CommandError(
            f"the files are for different schemes: {chains.name} is decode, and "
            f"{vectors.name} is prefill"
        )
    first, second = ({"poc_stronger_rng": False} | r.challenge.stated() for r in (a, b))
    names = [name for name in first if second.get(name, first[name]) != first[name]]
    if any_model and "model" in names:
        names.remove("model")
    if names:
        causes = "; ".join(
            f"{name} is {first[name]!r} in {a.name} and {second[name]!r} in {b.name}"
            for name in names
        )
        hint = " (--model takes both as claims to run one)" * (names == ["model"])
        raise CommandError(f"the files cannot be compared: {causes}{hint}")


def _span(recording: Recording) -> str:
    nonces = recording.answers
    return f"{recording.name} has {len(nonces):,} from {min(nonces)} to {max(nonces)}"


@dataclass(frozen=True)
class Pair:
    reference: Recording
    """The recording that plays the validator."""
    claimed: Recording
    nonces: list[int]
    """The nonces that both recordings have."""

    @classmethod
    def read(cls, paths: Sequence[Path], given: Challenge, any_model: bool) -> Self:
        with progress("reading", None, iterable=paths, unit=" files") as bar:
            a, b = [read(path, given) for path in bar]
        _check_alike(a, b, any_model)
        nonces = [nonce for nonce in a.answers if nonce in b.answers]
        if not nonces:
            raise CommandError(
                f"the files have no nonce in common: {_span(a)}, and {_span(b)}"
            )
        pair = cls(a, b, nonces)
        pair._check_unstated()
        return pair

    @property
    def challenge(self) -> Challenge:
        stated = self.claimed.challenge.stated() | self.reference.challenge.stated()
        return Challenge(**stated)

    @cached_property
    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.reference.vectors(self.nonces), self.claimed.vectors(self.nonces)

    @cached_property
    def distances(self) -> np.ndarray:
        """Distances: NaN if the reference's vector is malformed, inf if the claim's."""
        found = distances(*self.vectors)
        found[~np.isfinite(found)] = np.inf
        found[~np.isfinite(self.vectors[0]).all(-1)] = np.nan
        if np.isnan(found).all():
            raise CommandError(
                f"{self.reference.name} has no finite vector for any common nonce"
            )
        return found

    def _check_unstated(self) -> None:
        for recording in self.reference, self.claimed:
            stated = recording.challenge.stated()
            names = [
                k for k in ("block_hash", "public_key", "seq_len") if k not in stated
            ]
            if not names:
                continue
            silence = f"{recording.name} does not state {', '.join(names)}"
            if names != ["seq_len"] and not self.challenge.decode:
                finite = self.distances[np.isfinite(self.distances)]
                if len(finite) and np.median(finite) > _UNRELATED_MEDIAN:
                    raise CommandError(
                        "the vectors are unrelated, as for different blocks or keys, "
                        f"and {silence}; for a verdict, give "
                        f"{', '.join(map(flag, names))}"
                    )
            tell("note", f"{silence}; the files are assumed to agree in that")
