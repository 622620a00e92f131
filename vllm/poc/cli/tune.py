"""`vllm poc tune`: search for the server settings that are paid most.

The search is greedy, since one start of a real model takes minutes. Each change is
tried on top of the best setting so far, and kept if more of its nonces arrive inside a
round's window and its artifacts pass. The list is gone through again until none gains.
"""

import asyncio
import hashlib
import json
import os
import re
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from vllm.fork.commands.client import WORK_SECONDS
from vllm.fork.commands.files import read_text
from vllm.fork.commands.report import CommandError, Exit, Report, tell
from vllm.fork.commands.signals import on_signals
from vllm.gonka.models import SAMPLE_SIZE, WINDOW_SECONDS
from vllm.poc.cli import candidates, dtypes, flags, reference, trial, windows, writing
from vllm.poc.cli.candidates import Machine, Setting
from vllm.poc.cli.choice import against_reference, choose, flagged, network_of
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.fitness import Fitness
from vllm.poc.cli.recording import Answers, Challenge, Recording
from vllm.version import __version__

MIN_GAIN = 1.02
"""A smaller gain may be noise, and is not worth a change to a working node."""
_TUNING = re.compile(r"(VLLM|POC|NCCL|OMP|FLASHINFER|PYTORCH)_\w+")
_COUNTS = re.compile(r"([\d,]+) of ([\d,]+) \(")
_STRICTER = {"dist_threshold": min, "p_mismatch": min, "fraud_threshold": max}
_INCIDENTAL = ("VLLM_API_KEY", "VLLM_LOGGING_LEVEL")


def _variables() -> dict[str, str]:
    """Digests, since a value may be a secret."""
    return {
        name: hashlib.sha256(os.fsencode(value)).hexdigest()[:8]
        for name, value in os.environ.items()
        if _TUNING.fullmatch(name) and name not in _INCIDENTAL
    }


@dataclass(frozen=True)
class Outcome:
    log: str
    nonces_per_minute: float | None = None
    """One replica's paid nonces over the window's length, or None if discarded."""
    evidence: str = ""
    is_error: bool = False
    """Whether an error discarded the setting before its artifacts were judged."""
    fraud_chance: float | None = None
    highest_fraud_chance: float | None = None
    early_share: float | None = None

    @property
    def is_estimate(self) -> bool:
        """An earlier release stored the rate of mining, and counted no callbacks."""
        return self.nonces_per_minute is not None and self.early_share is None

    def judged(self, fitness: Fitness) -> "Outcome":
        prefix = {True: "", False: "fails the reference: ", None: "not shown to pass: "}
        return replace(
            self,
            nonces_per_minute=self.nonces_per_minute if fitness.passed else None,
            evidence=f"{prefix[fitness.passed]}{fitness}",
            fraud_chance=fitness.chance,
            highest_fraud_chance=fitness.highest_chance,
        )


@dataclass
class State:
    """What a run saves, so that the next can resume from it."""

    subject: dict[str, Any]
    """All that an outcome depends on, other than its setting."""
    outcomes: dict[str, Outcome]
    own_reference: Answers
    variables: dict[str, str] | None = None
    """Digests of the shell's variables that tune a server, if they were noted."""

    def save(self, path: Path) -> None:
        with writing.atomically(path) as file:
            file.write(_STATE.dump_json(self, indent=1))

    @staticmethod
    def load(path: Path, subject: dict[str, Any]) -> "State":
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                return State(subject, {}, {}, _variables())
            return _STATE.validate_json(read_text(path))
        except OSError as error:
            raise CommandError(f"cannot use {path}: {error.strerror}") from None
        except ValueError:
            raise CommandError(f"{path} is not a state of `vllm poc tune`") from None

    def check(self, path: Path, subject: dict[str, Any]) -> None:
        """Refuse to mix outcomes."""
        before, variables = self.subject, _variables()
        if self.variables is None:
            self.variables = variables
        if changed := dict(variables.items() ^ self.variables.items()):
            raise CommandError(
                f"{path} was measured with another {', '.join(sorted(changed))} in the "
                "environment; restore that, or give another --state"
            )
        for name in subject | before:
            if before.get(name) != subject.get(name):
                raise CommandError(
                    f"{path} was measured with {name} {before.get(name)!r}, not "
                    f"{subject.get(name)!r}; give another --state"
                )


_STATE = TypeAdapter(State)


class Tuner:
    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.machine = Machine.find(args.gpus)
        if args.reference:
            self._reference = reference.read(args.reference, args)
        else:
            self._reference = Recording("", Challenge.of(args), {})
        self.challenge = self._reference.challenge

        base = Setting.parse(args.server_flags)
        if not base.has_layout:
            base = candidates.layout(self.machine.num_gpus, 1) | base
        self.base = self.best = base
        dtype = dtypes.of_settings(base.values, self.machine.capability is None)
        if args.reference:
            choice = against_reference(args, self._reference, [args.model], dtype)
        else:
            choice = choose(args, self.challenge.decode, [args.model], dtype, dtype)
        self.test, self.test_text = choice.strict, choice.describe(choice.strict)
        network = network_of(args, [args.model, self._reference.stated_model])
        own = [Setting.parse(words) for words in args.changes or ()]
        self._changes = own or candidates.changes(
            self.machine, base, network, self.challenge.decode
        )
        for setting in base, *(base | change for change in own):
            if not self.num_replicas(setting):
                raise CommandError(
                    f"`{setting}` needs {setting.num_gpus} GPUs, and there are "
                    f"{self.machine.num_gpus}"
                )

        answers = json.dumps(sorted(self._reference.answers.items())).encode()
        subject = self.challenge.stated() | vars(self.test)
        subject |= {
            "reference": hashlib.sha256(answers).hexdigest()[:16],
            "duration": args.duration or WINDOW_SECONDS,
            "device": self.machine.name,
            "version": __version__,
        }
        self._path = args.state / "state.json"
        self._state = State.load(self._path, subject)
        # A run keeps a stricter test that it began with, unless another is asked for.
        asked = {*flagged(args)}
        if args.network:
            asked |= {"dist_threshold", "p_mismatch"}
        before = self._state.subject
        kept = {
            name: before[name]
            for name, figure in vars(self.test).items()
            if name not in asked
            and isinstance(before.get(name), int | float)
            and _STRICTER[name](before[name], figure) == before[name]
        }
        if args.duration is None and isinstance(before.get("duration"), int | float):
            subject["duration"] = before["duration"]
        self.window: float = subject["duration"]
        self._state.check(self._path, subject | kept)
        if (test := replace(self.test, **kept)) != self.test:
            self.test, self.test_text = test, "that of the earlier run"
        writing.check_writable(self._path)
        self._sample_size = self._check_sample_size()
        self.tried: dict[str, Setting] = {}
        """The settings tried, in order, with those of an earlier run."""

    def _fitness(self, n_mismatch: int, n_total: int) -> Fitness:
        return Fitness(n_mismatch, n_total, self.test, self._args.max_fraud_chance)

    def _check_sample_size(self) -> int:
        """The nonces by which a setting is judged, which must be enough for a pass."""
        size = len(self._reference.answers) or SAMPLE_SIZE
        num_more = self._fitness(0, size).num_to_decide or 0
        if num_more and self._reference.answers:
            raise CommandError(
                f"{self._reference.name} has {size:,} nonces, and no setting can pass "
                f"this test on fewer than {size + num_more:,}"
            )
        return size + num_more

    def num_replicas(self, setting: Setting) -> int:
        return self.machine.num_gpus // setting.num_gpus

    def outcome(self, setting: Setting) -> Outcome:
        """One that has passed is judged again: an earlier run may have asked less."""
        stored = self._state.outcomes[str(setting)]
        counts = _COUNTS.match(stored.evidence)
        if not (counts and self._reference.answers):
            return stored
        n_mismatch, n_total = (int(text.replace(",", "")) for text in counts.groups())
        return stored.judged(self._fitness(n_mismatch, n_total))

    def rate(self, setting: Setting) -> float:
        """The whole machine's rate, or 0 if the setting is discarded or untried."""
        if str(setting) not in self.tried:
            return 0
        return self.num_replicas(setting) * (
            self.outcome(setting).nonces_per_minute or 0
        )

    def num_paid(self, setting: Setting) -> int:
        return round(self.rate(setting) * self.window / 60)

    def describe(self, setting: Setting) -> str:
        outcome, replicas = self.outcome(setting), self.num_replicas(setting)
        if outcome.nonces_per_minute is None:
            return f"discarded: {outcome.evidence} ({self._args.state / outcome.log})"
        shared = f" in {replicas} replicas" if replicas > 1 else ""
        paid = f"{self.num_paid(setting):,} paid nonces{shared}"
        if outcome.is_estimate:
            return f"about {paid}, by a rate that --retry replaces; {outcome.evidence}"
        return f"{paid}, early share {outcome.early_share:.2f}; {outcome.evidence}"

    async def _measure(self, client: PocClient, log: str) -> Outcome:
        challenge = await client.with_model(replace(self.challenge, model=None))
        chat = {"model": challenge.model, "prompt": "Hello", "max_tokens": 4}
        await client.call(
            "/v1/completions", chat, needs="choices", seconds=WORK_SECONDS
        )
        # The check comes first, so it also warms the kernels up for the timing.
        if answers := self._reference.answers or self._state.own_reference:
            recording = Recording("", challenge, answers)
            standing = await reference.stand(
                client, recording, self.test, self._args.max_fraud_chance
            )
            if standing.n_excluded:
                return Outcome(log, None, f"fails the reference: {standing.evidence()}")
            outcome = Outcome(log).judged(standing.fitness)
            if not standing.passed:
                return outcome
        else:
            answers, _ = await client.generate(challenge, range(self._sample_size), 0)
            if len(answers) < self._sample_size:
                raise CommandError("the model gave no finite result for some nonces")
            outcome = Outcome(log, None, "its artifacts are the reference")
        payout = await windows.measure(client, challenge, self.window)
        if not payout.paid:
            raise CommandError(f"its round delivered nothing in {self.window:g} s")
        if not self._reference.answers:
            self._state.own_reference = answers
        if payout.is_late:
            cause = f"the network votes against a round as late as this: {payout}"
            return Outcome(log, None, cause, early_share=payout.early_share)
        rate = 60 * len(payout.paid) / self.window
        return replace(outcome, nonces_per_minute=rate, early_share=payout.early_share)

    def _is_worth_another_start(self, known: Outcome) -> bool:
        if known.nonces_per_minute is None and known.highest_fraud_chance is not None:
            return known.highest_fraud_chance <= self._args.max_fraud_chance
        return (known.is_error or known.is_estimate) and self._args.retry

    async def _try(self, setting: Setting) -> None:
        args, key = self._args, str(setting)
        if key in self.tried:
            return
        title = f"setting {len(self.tried) + 1}"
        tell(title, key or "no flags")
        known = self._state.outcomes.get(key)
        if known is None or self._is_worth_another_start(known):
            log = f"{hashlib.sha256(key.encode()).hexdigest()[:8]}.log"
            try:
                async with trial.serving(
                    args.model,
                    setting,
                    args.state / log,
                    args.start_timeout,
                    self.window,
                ) as client:
                    outcome = await self._measure(client, log)
            except CommandError as error:
                outcome = Outcome(log, None, str(error), is_error=True)
            self._state.outcomes[key] = outcome
            self._state.save(self._path)
        else:
            title += ", from an earlier run"
        self.tried[key] = setting
        tell(title, self.describe(setting))

    async def search(self) -> None:
        await self._try(self.base)
        start = None
        while start != self.best:
            start = self.best
            for change in self._changes:
                setting = self.best | change
                if self.num_replicas(setting):
                    await self._try(setting)
                if self.rate(setting) > MIN_GAIN * self.rate(self.best):
                    self.best = setting


async def _search(tuner: Tuner, seconds: float) -> bool:
    """Run the search. False if the time budget or a signal cut it short."""
    search = asyncio.create_task(tuner.search())
    with on_signals(search.cancel):
        await asyncio.wait([search], timeout=seconds)
        search.cancel()
        await asyncio.wait([search])
    if not search.cancelled():
        search.result()
    return not search.cancelled()


def _report(tuner: Tuner, is_complete: bool) -> Report:
    def written(setting: Setting) -> dict[str, Any]:
        return {"args": flags.words(setting.flags), "variables": setting.variables}

    trials = [
        written(setting)
        | vars(tuner.outcome(setting))
        | {"replicas": tuner.num_replicas(setting)}
        | {"paid_nonces": tuner.num_paid(setting)}
        for setting in tuner.tried.values()
    ]
    rows = [("challenge", str(tuner.challenge)), ("test", tuner.test_text)]
    for number, (key, setting) in enumerate(tuner.tried.items(), 1):
        rows += [
            (f"setting {number}", key or "no flags"),
            ("", tuner.describe(setting)),
        ]
    if not is_complete:
        rows.append(("unfinished", "run the same command again to go on"))
    fields = {**tuner.challenge.stated(), "trials": trials, "complete": is_complete}
    fields |= {**vars(tuner.test), "test": tuner.test_text, "duration": tuner.window}
    if not (rate := tuner.rate(tuner.best)):
        rows.append(("result", "no setting has passed"))
        return Report(fields | {"best": None}, rows, Exit.ERROR)

    paid = tuner.num_paid(tuner.best)
    best = written(tuner.best)
    best.update(nonces_per_minute=rate, paid_nonces=paid)
    first = tuner.rate(tuner.base)
    gain = f", {rate / first:.2f} times the first setting" if first else ""
    rows += [
        ("best", f"{paid:,} paid nonces in {tuner.window:g} s{gain}"),
        ('"args"', json.dumps(best["args"])),
        *(("variable", f"{k}={v}") for k, v in best["variables"].items()),
    ]
    return Report(fields | {"best": best}, rows)


def run(args: Namespace) -> Report:
    tuner = Tuner(args)
    if not args.reference:
        tell(
            "note",
            "without --reference, settings are only checked against the first one, "
            "and not against the network",
        )
    return _report(tuner, asyncio.run(_search(tuner, 60 * args.budget)))
