"""The binomial test, and the text that reports its evidence."""

from argparse import Namespace
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from vllm.poc import validation
from vllm.poc.cli import networks
from vllm.poc.cli.recording import Challenge, Recording
from vllm.poc.cli.report import Exit, Rows, tell
from vllm.poc.validation import StatTest

NUM_SHOWN = 10
_QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


def stat_test(
    args: Namespace,
    recordings: Sequence[Recording] = (),
    challenge: Challenge | None = None,
    default: StatTest | None = None,
) -> StatTest:
    """The test to apply. A flag overrides `--network`, which overrides the default."""
    challenges = [challenge] if challenge else [r.challenge for r in recordings]
    test = default or StatTest()
    if getattr(args, "network", None):
        test = networks.MODELS[args.network].test(challenges[0].decode)
        recordings = ()
    networks.advise(args, (each.model for each in challenges))
    given = {field.name: getattr(args, field.name, None) for field in fields(StatTest)}
    test = replace(test, **{k: v for k, v in given.items() if v is not None})
    for recording in recordings if args.dist_threshold is None else ():
        if recording.dist_threshold not in (None, test.dist_threshold):
            tell(
                "note",
                f"{recording.name} suggests --dist-threshold "
                f"{recording.dist_threshold}; the default, {test.dist_threshold}, is "
                "used",
            )
    return test


def p_value(n_mismatch: int, n_total: int, test: StatTest) -> float:
    return float(validation.p_value(n_mismatch, n_total, test.p_mismatch))


def fraud_cutoff(n_total: int, test: StatTest) -> int:
    """The fewest mismatches that count as fraud; above `n_total` if none do."""

    def is_fraud(n_mismatch: int) -> bool:
        return p_value(n_mismatch, n_total, test) < test.fraud_threshold

    return bisect_left(range(n_total + 1), True, key=is_fraud)


def summary(values: np.ndarray) -> dict[str, float] | None:
    """The mean and quantiles of the finite values."""
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    quantiles = np.quantile(values, list(_QUANTILES.values())).tolist()
    return {"mean": float(values.mean())} | dict(
        zip(_QUANTILES, quantiles, strict=True)
    )


def summary_text(figures: dict[str, float] | None) -> str:
    if figures is None:
        return "none is finite"
    return ", ".join(f"{name} {value:.3g}" for name, value in figures.items())


def some(texts: Sequence[object], total: int) -> str:
    shown = texts[:NUM_SHOWN]
    more = f" and {total - len(shown):,} more" if total > len(shown) else ""
    return ", ".join(map(str, shown)) + more


def verdict_rows(
    verdict: dict[str, Any], test: StatTest, mismatches: Sequence[object]
) -> Rows:
    """`mismatches` describes the first of the verdict's `mismatch_nonces`."""
    n_total, n_mismatch = verdict["n_total"], verdict["n_mismatch"]
    cutoff = fraud_cutoff(n_total, test)
    limit = (
        f"fraud is {cutoff:,} or more"
        if cutoff <= n_total
        else "too few nonces for any count to be fraud"
    )
    share = f"{n_mismatch / n_total:.1%} beyond dist_threshold {test.dist_threshold:g}"
    rows = [
        ("n_total", f"{n_total:,}"),
        ("n_mismatch", f"{n_mismatch:,} ({share}; {limit})"),
    ]
    if n_mismatch:
        rows.append(("mismatch_nonces", some(mismatches, n_mismatch)))
    if excluded := verdict["excluded_nonces"]:
        rows.append(("excluded_nonces", some(excluded, len(excluded))))
    odds = f"p_mismatch {test.p_mismatch:g}; fraud is below {test.fraud_threshold:g}"
    return [
        *rows,
        ("p_value", f"{verdict['p_value']:.3g} (at {odds})"),
        ("fraud_detected", str(verdict["fraud_detected"]).lower()),
    ]


def exit_of(verdict: dict[str, Any]) -> Exit:
    return Exit.FRAUD if verdict["fraud_detected"] else Exit.PASS
