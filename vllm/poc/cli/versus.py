"""`vllm poc versus`: may a host switch from the old server to the new one?

Each plays the rest of the network for the other. So the new one is tried both as a host
that is judged, and as a validator that must convict no honest host.
"""

import asyncio
from argparse import Namespace
from dataclasses import replace
from typing import Any

from yarl import URL

from vllm.fork.commands.report import CommandError, Report, progress, tell
from vllm.gonka.models import WINDOW_SECONDS, chat_rules
from vllm.poc.cli import dtypes, paid_path, receiver, replaying, windows
from vllm.poc.cli.checks import Check, concluded, rows_of
from vllm.poc.cli.choice import choose, network_of
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.fitness import Fitness
from vllm.poc.cli.recording import Answers, Challenge, Recording
from vllm.poc.cli.replaying import Side
from vllm.poc.cli.validate import judge
from vllm.poc.validation import StatTest

_DIRECTIONS = (("old", "new"), ("new", "old"))
_WARM_UP_NONCES = 64


async def _side(args: Namespace, url: URL) -> Side:
    client = await PocClient.connect(url, args.api_key)
    if client.is_manager:
        raise CommandError(
            f"{client.name} is a node manager, which passes no chat on; give a "
            "replica's own port"
        )
    if (await client.status())["status"] == "GENERATING":
        raise CommandError(f"{client.name} is mining a round; wait for its end")
    if not args.no_round:
        receiver.check_reachable(url, args.listen, args.callback_url)
        if not args.round and await paid_path.is_in_service(client):
            raise CommandError(
                f"{client.name} has answered chat, which a round aborts; --round "
                "allows that, and --no-round leaves the paid nonces out"
            )
    return Side(client, (await client.with_model(Challenge.of(args))).model)


def _challenge(args: Namespace, side: Side) -> Challenge:
    return replace(Challenge.of(args), model=side.model)


async def _sample(args: Namespace, prover: Side, paid: Answers) -> Answers:
    """Spread evenly over the round. Jobs mine what a short round lacks."""
    nonces = sorted(paid)
    size = min(args.sample, len(nonces))
    spread = (nonces[index * len(nonces) // size] for index in range(size))
    answers = {nonce: paid[nonce] for nonce in spread}
    first = max(paid, default=-1) + 1
    more = range(first, first + args.sample - size)
    with progress("mining", len(more)) as bar:
        for job in prover.client.in_jobs(more):
            answers |= (await prover.client.generate(_challenge(args, prover), job))[0]
            bar.update(len(job))
    return answers


async def _validation(
    args: Namespace, validator: Side, answers: Answers, test: StatTest
) -> Check:
    recording = Recording("", _challenge(args, validator), answers)
    replies = await judge(validator.client, recording, list(answers), test)
    n_total, n_mismatch = (
        sum(reply[key] for reply in replies) for key in ("n_total", "n_mismatch")
    )
    if n_total < args.sample:
        return Check(False, f"{args.sample - n_total:,} nonces gave no finite result")
    fitness = Fitness(n_mismatch, n_total, test, args.max_fraud_chance)
    return Check(fitness.passed, str(fitness))


def _earnings(args: Namespace, old: windows.Payout, new: windows.Payout) -> Check:
    text = f"old {old}; new {new}"
    if not old.paid:
        return Check(None, f"{text}; raise --duration, or see --listen")
    ratio = len(new.paid) / len(old.paid)
    text = f"{ratio:.3f} times the old ({args.min_ratio:g} needed): {text}"
    if new.is_late:
        return Check(False, f"{text}, which the network votes against")
    return Check(ratio >= args.min_ratio, text)


async def _versus(args: Namespace) -> Report:
    if args.old == args.new:
        raise CommandError("OLD and NEW are the same server")
    sides = {"old": await _side(args, args.old), "new": await _side(args, args.new)}
    names = [n for s in sides.values() for n in await s.client.names_of(s.model)]
    old, new = [await dtypes.of_server(side.client) for side in sides.values()]
    choice = choose(args, args.decode, names, new, old)
    test, rules = choice.strict, chat_rules(network_of(args, names))

    # Chat is quick, so a server that cannot replay is found before the long rounds.
    checks: dict[str, Check] = {}
    for judged, other in _DIRECTIONS:
        checks[f"{other}_replays_{judged}"] = await replaying.check(
            sides[judged], sides[other], rules, args.chats, args.chat_tokens
        )
    found: dict[str, windows.Payout] = {}
    # One after the other, since the two may share a machine.
    for name, side in () if args.no_round else sides.items():
        challenge = _challenge(args, side)
        await side.client.generate(challenge, range(_WARM_UP_NONCES))
        found[name] = await windows.measure(
            side.client, challenge, args.duration, args.listen, args.callback_url
        )
    for judged, other in _DIRECTIONS:
        paid = found[judged].paid if found else {}
        answers = await _sample(args, sides[judged], paid)
        checks[f"{other}_validates_{judged}"] = await _validation(
            args, sides[other], answers, test
        )
    if found:
        checks["paid_nonces"] = _earnings(args, **found)

    challenge = _challenge(args, sides["new"])
    fields: dict[str, Any] = challenge.stated() | vars(test)
    fields["test"] = choice.describe(test)
    fields["checks"] = {name: vars(check) for name, check in checks.items()}
    rows = []
    for name, side in sides.items():
        version = await side.client.version()
        rows.append((name, f"{side.client.name}, vLLM {version}"))
        fields[name] = {"url": side.client.name, "version": version}
        if payout := found.get(name):
            fields[name]["paid_nonces"] = len(payout.paid)
            fields[name]["early_share"] = payout.early_share
    rows += [("challenge", str(challenge)), ("test", fields["test"])]
    rows += rows_of(checks)
    rows += [] if found else [("paid nonces", "not compared, for --no-round")]
    return concluded(fields, rows, [c.passed for c in checks.values()])


def run(args: Namespace) -> Report:
    if args.decode and not args.no_round and args.duration != WINDOW_SECONDS:
        tell(
            "note",
            "a server of this fork plans for the window that it knows, so start it "
            f"with POC_WINDOW={args.duration:g}",
        )
    return asyncio.run(_versus(args))
