"""`vllm poc compare`: judge one file of artifacts against another, with no server.

The first file plays the validator.
"""

from argparse import Namespace
from typing import Any

import numpy as np

from vllm.fork.commands.report import CommandError, Exit, Report, tell
from vllm.poc.cli import plots, verdicts
from vllm.poc.cli.choice import Choice, choose
from vllm.poc.cli.pairs import Pair
from vllm.poc.cli.recording import Challenge
from vllm.poc.validation import StatTest, judge

NO_MARGINS = (
    "decode files hold no margins, and after one differing point even honest chains "
    "have nothing in common"
)


def _vectors(args: Namespace, pair: Pair, choice: Choice) -> tuple[StatTest, Report]:
    figures = verdicts.summary(pair.distances)
    strict = lenient = vars(judge(pair.nonces, *pair.vectors, choice.strict))
    if strict["fraud_detected"] and not choice.is_known:
        lenient = vars(judge(pair.nonces, *pair.vectors, choice.lenient))
    test, verdict = verdicts.settle(choice, strict, lenient, pair.claimed)
    if args.plot:
        series = plots.Series(f"{args.b.name} against {args.a.name}", pair.distances)
        plots.histogram(args.plot, [series], test.dist_threshold, plots.DISTANCE)
    rows = [("L2 distance", verdicts.summary_text(figures))]
    if n_malformed := int(np.isinf(pair.distances).sum()):
        rows.append(("malformed", f"{n_malformed:,} vectors of {args.b}"))
    rows += verdicts.verdict_rows(verdict, test, verdict["mismatch_nonces"])
    fields = {"distances": figures, "n_malformed": n_malformed, **verdict}
    return test, Report(fields, rows, verdicts.exit_of(verdict))


def _first_difference(a: str, b: str) -> int:
    steps = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(steps, min(len(a), len(b)))


def _chains(args: Namespace, pair: Pair, test: StatTest) -> Report:
    """Compare decode-scheme files, which hold points but no margins.

    Equal chains of points cannot mismatch, so the number of unequal ones is an upper
    bound on the mismatches.
    """
    if args.plot:
        raise CommandError(f"there are no distances to plot: {NO_MARGINS}")
    ours, theirs = pair.reference.answers, pair.claimed.answers
    steps = [
        _first_difference(ours[nonce], theirs[nonce])
        for nonce in pair.nonces
        if ours[nonce] != theirs[nonce] or not pair.claimed.is_whole_chain(nonce)
    ]
    n_total = len(pair.nonces)
    lowest_p_value = verdicts.p_value(len(steps), n_total, test)
    could_fail = verdicts.fraud_cutoff(n_total, test) <= n_total
    passes = lowest_p_value >= test.fraud_threshold and (could_fail or not steps)
    fields: dict[str, Any] = {
        "n_total": n_total,
        "n_diverged": len(steps),
        "first_differing_step": verdicts.summary(np.array(steps, float)),
        "p_value_at_least": lowest_p_value,
        "fraud_detected": False if passes else None,
    }
    rows = [("n_total", f"{n_total:,}"), ("n_diverged", f"{len(steps):,}")]
    if steps:
        figures = verdicts.summary_text(fields["first_differing_step"])
        rows.append(("first differing step", figures))
    if not passes:
        tell("error", f"no verdict: {NO_MARGINS}; `vllm poc validate` gives one")
        return Report(fields, rows, Exit.ERROR)
    rows += [
        ("p_value", f"{lowest_p_value:.3g} or more"),
        ("fraud_detected", "false, even if every diverged chain mismatches"),
    ]
    return Report(fields, rows)


def run(args: Namespace) -> Report:
    if args.plot:
        plots.check(args.plot)
    pair = Pair.read([args.a, args.b], Challenge.of(args), any_model=False)
    a, b, decode = pair.reference, pair.claimed, pair.challenge.decode
    choice = choose(args, decode, [a.challenge.model], a.dtype, b.dtype)
    if decode:
        test, body = choice.strict, _chains(args, pair, choice.strict)
    else:
        test, body = _vectors(args, pair, choice)
    n_a, n_b = len(a.answers), len(b.answers)
    fields = {
        "a": str(args.a),
        "b": str(args.b),
        **pair.challenge.stated(),
        "n_a": n_a,
        "n_b": n_b,
        **vars(test),
        "test": choice.describe(test),
    }
    rows = [
        ("challenge", str(pair.challenge)),
        ("nonces", f"{n_a:,} in A, {n_b:,} in B, {len(pair.nonces):,} in both"),
        ("test", choice.describe(test)),
    ]
    return Report(fields | body.fields, rows + body.rows, body.exit)
