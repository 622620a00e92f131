"""One verdict on a whole log, and the report that gives it."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nlargest
from itertools import islice
from math import inf
from typing import Any

from vllm.fork.commands.report import CommandError, Exit, Report, Table, tell
from vllm.gonka import audits
from vllm.gonka.models import MODELS
from vllm.poc.cli import verdicts
from vllm.poc.cli.audit.ledger import Entry, Kind, Ledger
from vllm.poc.validation import StatTest

# A long log has an honest answer that fails, so failures too are held to a rate.
_FAILURES = StatTest(p_mismatch=audits.HONEST_FAILURE_RATE, fraud_threshold=0.01)
_NUM_NEAREST = 3


def pooled(results: Iterable[Entry], margin_limit: float | None = None) -> Entry:
    """Fraud is too many failed answers, or too many misses among all their tokens.

    The first finds an executor that cheats now and then. The second finds one that
    cheats so slightly, or in answers so short, that each passes alone. So does a
    limit on their mean margin, which is sharper but needs calibrating.
    """
    total: Counter[str] = Counter()
    margins = miss_rate = max_gap = 0.0
    for result in results:
        total.update(answers=1, failed=int(not result["passed"]))
        if "n_tokens" in result:
            total.update(tokens=result["n_tokens"], misses=result["n_misses"])
            margins += result["mean_margin"] * result["n_tokens"]
            miss_rate = max(miss_rate, result["miss_rate"])
            max_gap = max(max_gap, result["max_gap"])
    most_failed = verdicts.fraud_cutoff(total["answers"], _FAILURES) - 1
    most_misses = audits.allowance(total["tokens"], miss_rate)
    mean_margin = margins / max(total["tokens"], 1)
    is_wide = margin_limit is not None and mean_margin > margin_limit
    is_fraud = total["failed"] > most_failed or total["misses"] > most_misses or is_wide
    return {
        "n_answers": total["answers"],
        "n_failed": total["failed"],
        "n_failed_allowed": most_failed,
        "n_tokens": total["tokens"],
        "n_misses": total["misses"],
        "n_misses_allowed": most_misses,
        "max_gap": max_gap,
        "mean_margin": mean_margin,
        "margin_limit": margin_limit,
        "fraud_detected": is_fraud,
    }


def _with_coverage(verdict: Entry, ledger: Ledger, max_skipped: float) -> Entry:
    """A cheat can hide in what was skipped. It cannot undo the fraud that was found."""
    num_judged = verdict["n_answers"]
    count = sum(each["counts"] for each in ledger.entries(Kind.SKIPPED))
    # In a short log, one record is more than any share.
    most = max(int(max_skipped * (count + num_judged)), int(num_judged > 1))
    verdict = verdict | {"n_skipped": count, "n_skipped_allowed": most}
    if verdict["fraud_detected"] or (num_judged and count <= most):
        return verdict
    cause = f"only {num_judged:,} of {count + num_judged:,} answers could be audited"
    return verdicts.withheld(
        verdict, f"{cause}; --max-skipped allows more to be skipped"
    )


def _place(entry: Entry) -> str:
    choice = f", choice {entry['choice']}" if entry["choice"] else ""
    return f"record {entry['record']}{choice}"


def _failure(result: Entry) -> str:
    if "fault" in result:
        return result["fault"]
    if result["n_past_stop"]:
        return f"{result['n_past_stop']:,} tokens come after it should have stopped"
    if (
        result["n_misses"] <= result["n_misses_allowed"]
        and (result["end_gap"] or 0) > result["end_gap_limit"]
    ):
        form = (
            "it ends early, after {n_tokens:,} tokens: the end's gap is {end_gap:.1f}"
        )
        return (form + " ({end_gap_limit:g} allowed)").format_map(result)
    return (
        "{n_misses:,} misses in {n_tokens:,} tokens ({n_misses_allowed:,} allowed),"
        " largest gap {max_gap:.1f} ({gap_limit:g} allowed)"
    ).format_map(result)


def _audit_rows(verdict: Entry, ledger: Ledger) -> Table:
    def counted(name: str) -> tuple[str, str]:
        return name, f"{verdict[name]:,} ({verdict[f'{name}_allowed']:,} allowed)"

    limit, is_fraud = verdict["margin_limit"], verdict["fraud_detected"]
    allowed = "" if limit is None else f" ({limit:g} allowed)"
    failed = (each for each in ledger.entries(Kind.VERDICT) if not each["passed"])
    return [
        ("audited", "{n_answers:,} answers, {n_tokens:,} tokens".format_map(verdict)),
        *([counted("n_skipped")] if verdict["n_skipped"] else []),
        counted("n_failed"),
        *((_place(e), _failure(e)) for e in islice(failed, verdicts.NUM_SHOWN)),
        counted("n_misses"),
        ("max_gap", f"{verdict['max_gap']:.1f}"),
        ("mean_margin", f"{verdict['mean_margin']:.3g}{allowed}"),
        ("fraud_detected", "no verdict" if is_fraud is None else str(is_fraud).lower()),
    ]


def _standing(vote: Entry) -> str:
    if "fault" in vote:
        return f"invalid: {vote['fault']}"
    figures = ["similarity {similarity:.4f} (must exceed {similarity_limit:g})"]
    if vote["n_masked_allowed"] is not None:
        figures += [
            "{n_above_ceiling:,} above ceiling ({n_above_ceiling_allowed:,} allowed)",
            "{n_masked:,} masked ({n_masked_allowed:,} allowed)",
        ]
    start = (
        f"{vote['nearness']:.0%} of the way to invalid" if vote["valid"] else "invalid"
    )
    return f"{start}: {', '.join(figures).format_map(vote)}"


def _vote_rows(counts: Entry, ledger: Ledger) -> Table:
    def nearness(vote: Entry) -> float:
        return inf if vote["nearness"] is None else vote["nearness"]

    if not counts["n_scored"]:
        return []
    keys = {vote["rules"] for vote in ledger.entries(Kind.VOTE)}
    rules = sorted(
        MODELS[key].name if key else "its most lenient model" for key in keys
    )
    num_shown = min(max(counts["n_invalid"], _NUM_NEAREST), verdicts.NUM_SHOWN)
    nearest = nlargest(num_shown, ledger.entries(Kind.VOTE), key=nearness)
    size = "would vote {n_invalid:,} of {n_scored:,} answers invalid".format_map(counts)
    return [
        ("the network", f"{size}, by the rules for {' and '.join(rules)}"),
        *((_place(vote), _standing(vote)) for vote in nearest),
    ]


def _tell_notes(args: Namespace, ledger: Ledger) -> None:
    for kind, verb in (Kind.SKIPPED, "skipped"), (Kind.UNSCORED, "no vote on"):
        for cause, count in ledger.causes(kind, verdicts.NUM_SHOWN):
            first = islice(ledger.entries(kind, cause), verdicts.NUM_SHOWN)
            numbers = verdicts.some([entry["record"] for entry in first], count)
            tell("note", f"{args.file}: {verb} record {numbers}: {cause}")
    if count := ledger.num_repeats:
        tell("note", f"{args.file}: {count:,} answers repeat others, and count once")
    if count := sum(e.get("prompt_differs", 0) for e in ledger.entries(Kind.VERDICT)):
        tell(
            "note",
            f"for {count:,} audited answers the executor ran another prompt than this "
            "server builds; compare their chat templates",
        )


@dataclass(frozen=True, kw_only=True)
class _LongReport(Report):
    """Its JSON has the ledger's lists too, which are written as they are read."""

    ledger: Ledger

    def show(self, as_json: bool) -> Exit:
        if not as_json:
            return super().show(as_json)
        write = sys.stdout.write
        write(json.dumps(self.fields, allow_nan=False).removesuffix("}"))
        for kind in Kind:
            write(f', "{kind}": [')
            for index, entry in enumerate(self.ledger.entries(kind)):
                write(", " * bool(index) + json.dumps(entry))
            write("]")
        write("}\n")
        return self.exit


def report(args: Namespace, ledger: Ledger) -> Report:
    _tell_notes(args, ledger)
    verdict = pooled(ledger.entries(Kind.VERDICT), args.margin_limit)
    votes = Counter(vote["valid"] for vote in ledger.entries(Kind.VOTE))
    if not verdict["n_answers"] and not votes:
        raise CommandError(f"{args.file} has no answer that can be audited")
    verdict = _with_coverage(verdict, ledger, args.max_skipped)
    counts = {"n_scored": votes.total(), "n_invalid": votes[False]}
    fields: dict[str, Any] = {"file": str(args.file), **verdict, **counts}
    rows = _audit_rows(verdict, ledger) + _vote_rows(counts, ledger)
    return _LongReport(fields, rows, verdicts.exit_of(verdict), ledger=ledger)
