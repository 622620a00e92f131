"""`vllm poc calibrate`: recommend a test that tells honest hosts from cheating ones."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vllm.fork.commands.files import json_values
from vllm.fork.commands.report import CommandError, Exit, Report, Table, tell
from vllm.gonka.models import FRAUD_THRESHOLD, P_MISMATCH, SAMPLE_SIZE
from vllm.poc.cli import planning, plots, verdicts
from vllm.poc.cli.choice import network_of
from vllm.poc.cli.compare import NO_MARGINS
from vllm.poc.cli.pairs import Pair
from vllm.poc.cli.recording import Challenge
from vllm.poc.validation import StatTest

_SHAPE = ("seq_len", "k_dim", "max_tokens")


@dataclass(frozen=True)
class Sample:
    paths: list[Path]
    kind: str
    challenge: Challenge
    values: np.ndarray
    """A distance for each nonce, or in the decode scheme its largest margin."""

    @property
    def name(self) -> str:
        return " against ".join(map(str, reversed(self.paths)))


def _from_report(path: Path, kind: str) -> Sample:
    with suppress(ValueError, LookupError, TypeError):
        [report] = json_values(path)
        challenge = Challenge(
            seq_len=int(report["seq_len"]), max_tokens=int(report["max_tokens"])
        )
        if margins := [
            float(row["mismatch_margin_max"]) for row in report["per_nonce"]
        ]:
            return Sample([path], kind, challenge, np.array(margins))
    raise CommandError(
        f"--{kind} takes two files of artifacts, or one report of `vllm poc validate "
        f"--json` on decode artifacts, which {path} is not"
    )


def _sample(paths: list[Path], kind: str, given: Challenge) -> Sample:
    if len(paths) == 1:
        return _from_report(paths[0], kind)
    if len(paths) > 2:
        raise CommandError(f"--{kind} takes one pair of files; repeat it for more")
    pair = Pair.read(paths, given, any_model=kind == "cheating")
    if pair.challenge.decode:
        raise CommandError(
            f"{NO_MARGINS}; save `vllm poc validate FILE --json` for each prover's "
            "file, and give those reports, one to a flag"
        )
    values = pair.distances[~np.isnan(pair.distances)]
    return Sample(paths, kind, pair.challenge, values)


def _check_alike(samples: list[Sample]) -> None:
    """Block hashes and keys may differ, but a threshold holds for one `_SHAPE` only."""
    if len({sample.challenge.decode for sample in samples}) > 1:
        raise CommandError("the files are for different schemes, prefill and decode")
    for name in (*_SHAPE, "model"):
        seen = {getattr(sample.challenge, name): sample.name for sample in samples}
        seen.pop(None, None)
        if len(seen) > 1:
            cause = " and ".join(f"{k!r} in {where}" for k, where in seen.items())
            if name in _SHAPE:
                raise CommandError(f"the pairs differ: {name} is {cause}")
            tell("note", f"a threshold holds for one model, but it is {cause}")


def _evidence(sample: Sample, plan: planning.Plan | None) -> dict[str, Any]:
    fields = {
        "name": sample.name,
        "n_total": len(sample.values),
        "distances": verdicts.summary(sample.values),
    }
    if plan is not None:
        fields["n_mismatch"] = int((sample.values > plan.test.dist_threshold).sum())
    return fields


def _evidence_text(fields: dict[str, Any]) -> str:
    beyond = f"{fields['n_mismatch']:,} of " if "n_mismatch" in fields else ""
    return (
        f"{fields['name']}: {beyond}{fields['n_total']:,} nonces"
        f"{beyond and ' mismatch'}; {verdicts.summary_text(fields['distances'])}"
    )


def _rates(plan: planning.Plan) -> dict[str, Any]:
    return {
        "sample_size": plan.sample_size,
        "fraud_from_mismatches": plan.cutoff,
        "false_accusation_rate": plan.false_accusation_rate,
        "missed_fraud_rate": plan.missed_fraud_rate,
    }


def _rates_text(plan: planning.Plan) -> str:
    return (
        f"fraud from {plan.cutoff} mismatches; false accusations at most "
        f"{plan.false_accusation_rate:.2g}, missed fraud at most "
        f"{plan.missed_fraud_rate:.2g}"
    )


def _recommendation(plan: planning.Plan) -> tuple[dict[str, Any], Table]:
    network, test = plan.on(SAMPLE_SIZE), plan.test
    fields = {
        **vars(test),
        **_rates(plan),
        "honest_mismatch_rate": plan.honest_rate,
        "cheating_mismatch_rate": plan.cheating_rate,
        "network_sample": _rates(network),
    }
    return fields, [
        (
            "recommended",
            f"--dist-threshold {test.dist_threshold:g} --p-mismatch "
            f"{test.p_mismatch:g} --fraud-threshold {test.fraud_threshold:g} "
            f"--sample {plan.sample_size}",
        ),
        (
            "mismatch rates",
            f"honest at most {plan.honest_rate:.2%}, cheating at least "
            f"{plan.cheating_rate:.2%}, each with {planning.CONFIDENCE:.0%} confidence",
        ),
        *((f"on {p.sample_size} nonces", _rates_text(p)) for p in (plan, network)),
    ]


def _series(sample: Sample) -> plots.Series:
    short = " against ".join(path.name for path in reversed(sample.paths))
    return plots.Series(f"{sample.kind}: {short}", sample.values, sample.kind)


def run(args: Namespace) -> Report:
    if args.plot:
        plots.check(args.plot)
    given = Challenge.of(args)
    honest = [_sample(paths, "honest", given) for paths in args.honest]
    cheating = [_sample(paths, "cheating", given) for paths in args.cheating]
    samples = honest + cheating
    _check_alike(samples)
    key = network_of(args, [honest[0].challenge.model])
    if key and not args.network:
        tell("note", f"--network {key} keeps the network's rates for this model")
    p_mismatch, fraud_threshold = args.p_mismatch, StatTest.fraud_threshold
    if args.network:
        p_mismatch = P_MISMATCH if p_mismatch is None else p_mismatch
        fraud_threshold = FRAUD_THRESHOLD
    plan_against = partial(
        planning.plan,
        [sample.values for sample in honest],
        fraud_threshold=args.fraud_threshold or fraud_threshold,
        max_missed_fraud=args.max_missed_fraud,
        p_mismatch=p_mismatch,
    )
    plan = plan_against([sample.values for sample in cheating])
    if args.plot:
        plots.histogram(
            args.plot,
            [_series(sample) for sample in samples],
            None if plan is None else plan.test.dist_threshold,
            plots.MARGIN if honest[0].challenge.decode else plots.DISTANCE,
        )

    fields: dict[str, Any] = {
        "separated": plan is not None,
        "honest": [],
        "cheating": [],
    }
    rows = []
    for sample in samples:
        fields[sample.kind].append(evidence := _evidence(sample, plan))
        rows.append((sample.kind, _evidence_text(evidence)))
    if plan is not None:
        more_fields, more_rows = _recommendation(plan)
        return Report(fields | more_fields, rows + more_rows)

    hidden = [s.name for s in cheating if plan_against([s.values]) is None]
    fixed = "" if p_mismatch is None else f" at --p-mismatch {p_mismatch:g}"
    rows.append(
        (
            "no recommendation",
            f"honest and cheating do not separate{fixed}: on this many nonces, no "
            f"threshold is shown to work with a sample of up to "
            f"{planning.MAX_SAMPLE_SIZE:,}",
        )
    )
    rows += [("not told from honest", name) for name in hidden]
    return Report(fields | {"not_separated": hidden}, rows, Exit.ERROR)
