"""`vllm poc audit`: have a server check who sampled the answers in a log of chat."""

import asyncio
import sqlite3
from argparse import Namespace
from collections.abc import Iterator

from vllm.fork.commands.client import Client
from vllm.fork.commands.report import CommandError, Report, progress
from vllm.poc.cli.audit import chats, judging, records, summary, votes
from vllm.poc.cli.audit.chats import Answer, Unfit
from vllm.poc.cli.audit.ledger import Entry, Kind, Ledger


def _skipped(unfit: Unfit) -> Entry:
    return {"cause": unfit.cause, "counts": unfit.may_be_answer}


def _is_new(answer: Answer, ledger: Ledger) -> bool:
    """A repeat is no new evidence, and would count one unlucky answer many times."""
    asked = answer.request, answer.seeds
    given = answer.token_ids, repr(answer.message), answer.miscount
    return answer.token_ids is None or ledger.is_new(*asked, *given)


def _answers(args: Namespace, ledger: Ledger) -> Iterator[Answer]:
    number = 0
    for number, record in enumerate(records.read(args.file), 1):
        try:
            found = chats.answers(number, record)
        except Unfit as unfit:
            ledger.add(Kind.SKIPPED, number, None, _skipped(unfit))
        else:
            yield from (answer for answer in found if _is_new(answer, ledger))
    if not number:
        raise CommandError(f"{args.file} holds no records")


async def _check(client: Client, args: Namespace, answer: Answer, into: Ledger) -> None:
    place = answer.record, answer.choice
    try:
        into.add(Kind.VERDICT, *place, await judging.judge(client, args, answer))
    except Unfit as unfit:
        into.add(Kind.SKIPPED, *place, _skipped(unfit))
    if answer.positions:
        try:
            into.add(Kind.VOTE, *place, await votes.vote(client, args, answer))
        except Unfit as unfit:
            into.add(Kind.UNSCORED, *place, {"cause": unfit.cause})


async def _check_all(args: Namespace, ledger: Ledger) -> None:
    client, answers = Client(args.url, args.api_key), _answers(args, ledger)
    with progress("auditing", None, unit=" answers") as bar:

        async def work() -> None:
            for answer in answers:  # So only those in flight are in memory.
                await _check(client, args, answer, ledger)
                bar.update()

        await asyncio.gather(*(work() for _ in range(args.concurrency)))


def run(args: Namespace) -> Report:
    try:
        asyncio.run(_check_all(args, ledger := Ledger()))
        return summary.report(args, ledger)
    except sqlite3.OperationalError as error:
        raise CommandError(f"cannot keep the results under TMPDIR: {error}") from None
