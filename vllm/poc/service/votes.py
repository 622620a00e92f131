"""What is recorded of each validation: one log line, and metrics.

The network learns a verdict only from a callback. So a validation with a callback URL
is a "vote", and one without, such as a self-test's deliberate forgery, is a "check".
"""

import asyncio
import logging
import math
from enum import StrEnum
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram

from vllm.logger import init_logger
from vllm.poc.service.jobs import Job
from vllm.poc.service.metrics import DISTANCES, MARGINS

logger = init_logger(__name__)

# Fraud is rare, so votes against this many provers in a row suggest that this validator
# is at fault.
SUSPICIOUS_STREAK = 3
_KINDS = ("vote", "check")
_OUTCOMES = ("match", "mismatch", "excluded")


class Verdict(StrEnum):
    HONEST = "honest"
    FRAUD = "fraud"
    ABSTAINED = "abstained"
    """The network reads a result with an excluded nonce as an abstention."""
    FAILED = "failed"
    CANCELLED = "cancelled"

    @classmethod
    def of(cls, result: dict[str, Any]) -> "Verdict":
        if result["n_excluded"]:
            return cls.ABSTAINED
        return cls.FRAUD if result["fraud_detected"] else cls.HONEST


class Votes:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, label: str) -> Counter:
            return Counter(f"vllm:poc_{name}", text, ["kind", label], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"vllm:poc_{name}", text, ["kind"], registry=registry, buckets=buckets
            )

        self._verdicts = counter("validations", "Validations, by verdict.", "verdict")
        self._nonces = counter("validated_nonces", "Nonces judged.", "outcome")
        self._gaps = {
            "distance": histogram(
                "validation_distance", "A prover's vector from ours.", DISTANCES
            ),
            "margin": histogram(
                "validation_margin", "A trajectory's largest margin.", MARGINS
            ),
        }
        # Start every series at 0, or Prometheus would miss its first increase.
        for kind in _KINDS:
            for verdict in Verdict:
                self._verdicts.labels(kind, verdict)
            for outcome in _OUTCOMES:
                self._nonces.labels(kind, outcome)
            for gaps in self._gaps.values():
                gaps.labels(kind)
        self._accused: set[str] = set()
        """The provers that this node has voted fraud since its last vote of honest."""

    def record(self, job: Job, task: asyncio.Task[dict[str, Any]]) -> None:
        """Call it when any job's task is done."""
        if job.received is None:
            return
        kind = "check" if job.url is None else "vote"
        if task.cancelled():
            verdict, evidence = Verdict.CANCELLED, "no verdict was reached"
        elif error := task.exception():
            verdict, evidence = Verdict.FAILED, repr(error)
        else:
            verdict = Verdict.of(task.result())
            evidence = self._evidence(kind, job, task.result())
        self._verdicts.labels(kind, verdict).inc()

        prover = job.identifiers["public_key"]
        if kind == "vote":
            evidence += self._streak(verdict, prover)
        is_usual = kind == "check" or verdict == Verdict.HONEST
        logger.log(
            logging.INFO if is_usual else logging.WARNING,
            "PoC %s on %r at height %d: %s; %s",
            kind,
            prover,
            job.identifiers["block_height"],
            verdict,
            evidence,
        )

    def _evidence(self, kind: str, job: Job, result: dict[str, Any]) -> str:
        n_total, n_mismatch = result["n_total"], result["n_mismatch"]
        counts = n_total - n_mismatch, n_mismatch, result["n_excluded"]
        for outcome, count in zip(_OUTCOMES, counts, strict=True):
            self._nonces.labels(kind, outcome).inc(count)
        if "per_nonce" in result:
            name = "margin"
            gaps = [row["mismatch_margin_max"] for row in result["per_nonce"]]
        else:
            name, gaps = "distance", [d for d in job.distances if math.isfinite(d)]
        histogram = self._gaps[name].labels(kind)
        for gap in gaps:
            histogram.observe(gap)
        text = (
            f"{n_mismatch} of {n_total} beyond {job.test.dist_threshold:g}, "
            f"{result['n_excluded']} excluded, p_value {result['p_value']:.3g}"
        )
        if gaps:
            text += f", median {name} {np.median(gaps):.3g}, largest {max(gaps):.3g}"
        return text

    def _streak(self, verdict: Verdict, prover: str) -> str:
        if verdict == Verdict.HONEST:
            self._accused.clear()
        if verdict != Verdict.FRAUD:
            return ""
        if len(self._accused) < SUSPICIOUS_STREAK:
            self._accused.add(prover)
        if len(self._accused) < SUSPICIOUS_STREAK:
            return ""
        return (
            f". This node has voted against {SUSPICIOUS_STREAK} or more provers in a "
            "row: check it with `vllm poc selftest --reference FILE`"
        )
