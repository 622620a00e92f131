"""The binomial test, and the text that reports its evidence."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv

from vllm.fork.commands.report import Exit, Table, tell
from vllm.gonka.models import key_in
from vllm.poc import validation
from vllm.poc.cli.choice import Choice
from vllm.poc.cli.recording import Recording
from vllm.poc.validation import StatTest

NUM_SHOWN = 10
_WORDS = {True: "true", False: "false", None: "no verdict"}
_QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}


def p_value(n_mismatch: int, n_total: int, test: StatTest) -> float:
    return float(validation.p_value(n_mismatch, n_total, test.p_mismatch))


def fraud_cutoff(n_total: int, test: StatTest) -> int:
    """The fewest mismatches that count as fraud; above `n_total` if none do."""

    def is_fraud(n_mismatch: int) -> bool:
        return p_value(n_mismatch, n_total, test) < test.fraud_threshold

    return bisect_left(range(n_total + 1), True, key=is_fraud)


def upper_bound(hits: Any, trials: int, confidence: float) -> np.ndarray:
    """The one-sided Clopper-Pearson upper bound on a rate."""
    bound = betaincinv(hits + 1, np.maximum(trials - hits, 1), confidence)
    return np.where(hits < trials, bound, 1.0)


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
) -> Table:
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
        ("fraud_detected", _WORDS[verdict["fraud_detected"]]),
    ]


def withheld(verdict: dict[str, Any], cause: str) -> dict[str, Any]:
    tell("error", f"no verdict: {cause}")
    return verdict | {"fraud_detected": None}


def settle(
    choice: Choice, strict: dict[str, Any], lenient: dict[str, Any], claimed: Recording
) -> tuple[StatTest, dict[str, Any]]:
    """The test to report and its verdict, given those of the choice's two tests."""
    test, n_total = choice.strict, strict["n_total"]
    if lenient["fraud_detected"]:
        return choice.lenient, lenient
    if strict["fraud_detected"]:
        if key := key_in(claimed.challenge.model):
            tell("note", f"{claimed.name} suggests --network {key}")
        if claimed.dist_threshold not in (None, test.dist_threshold):
            threshold = claimed.dist_threshold
            tell("note", f"{claimed.name} suggests --dist-threshold {threshold}")
        strictly, leniently = (
            f"--dist-threshold {t.dist_threshold:g} --p-mismatch {t.p_mismatch:g}"
            for t in (test, choice.lenient)
        )
        return test, withheld(
            strict,
            f"{choice.basis}. This is fraud with {strictly}, and passes with "
            f"{leniently}. Give those two flags, which `vllm poc calibrate` "
            "recommends, or --network",
        )
    if strict["n_mismatch"] and fraud_cutoff(n_total, test) > n_total:
        cause = f"nonces mismatch, but no count of {n_total} could be fraud; check more"
        return test, withheld(strict, cause)
    return test, strict


def exit_of(verdict: dict[str, Any]) -> Exit:
    if verdict["fraud_detected"] is None:
        return Exit.ERROR
    return Exit.FAIL if verdict["fraud_detected"] else Exit.PASS
