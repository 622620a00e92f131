"""`vllm poc audit`: have a server check who sampled the answers in a log of chat."""

import asyncio
from argparse import Namespace
from collections import Counter
from http import HTTPStatus
from typing import Any

from vllm.fork.commands.client import WORK_SECONDS, Client, Refused, Reply
from vllm.fork.commands.report import CommandError, Report, Rows, progress, tell
from vllm.gonka import audits
from vllm.gonka.models import chat_rules
from vllm.poc.cli import chats, verdicts
from vllm.poc.cli.chats import Answer, Skipped
from vllm.poc.validation import StatTest

_CHAT = "/v1/chat/completions"
# These shape only the reply, of which nothing but the verdict is wanted.
_PLAIN_REPLY = {
    "stream": False,
    "stream_options": None,
    "logprobs": True,
    "top_logprobs": 1,
    "logprobs_mode": "raw_logprobs",  # Processed ones may be NaN in a forged answer.
    "logprob_token_ids": None,
    "prompt_logprobs": None,
    "replay_mode": None,
}
# One record can cause these. Any other status is the server's, and ends the command.
_OF_ONE_RECORD = HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR
# A long log has an honest answer that fails, so failures too are held to a rate.
_FAILURES = StatTest(p_mismatch=audits.HONEST_FAILURE_RATE, fraud_threshold=0.01)


def _thresholds(args: Namespace) -> dict[str, float]:
    """The server fills in the others, by its model."""
    given = {"miss_rate": args.miss_rate, "gap_limit": args.gap_limit}
    rules = chat_rules(args.network)
    rule = {name: getattr(rules, name) for name in given if args.network}
    return rule | {name: value for name, value in given.items() if value is not None}


async def _judge(client: Client, args: Namespace, answer: Answer) -> Reply | Skipped:
    body = answer.request | _PLAIN_REPLY | {"audit": _thresholds(args)}
    body["enforced_tokens"] = {"tokens": [{"token": i} for i in answer.token_ids]}
    body |= {"model": args.model} if args.model else {}
    where = {"record": answer.record, "choice": answer.choice}
    try:
        reply = await client.call(_CHAT, body, needs="choices", seconds=WORK_SECONDS)
    except Refused as refusal:
        match refusal.status, refusal.reply.get("error"):
            case HTTPStatus.BAD_REQUEST, {"param": "enforced_tokens", "message": fault}:
                return where | {"passed": False, "fault": fault}
            case HTTPStatus.NOT_FOUND, {"param": "model"}:
                raise CommandError(f"{refusal} (--model sets the name)") from None
        if refusal.status not in _OF_ONE_RECORD:
            raise
        return Skipped(answer.record, str(refusal))
    if "audit" not in reply:
        raise CommandError(f"{client.name} cannot audit; start it with --enable-replay")
    del reply["audit"]["gaps"]
    is_same = answer.prompt_token_ids in (None, reply.get("prompt_token_ids"))
    return where | reply["audit"] | {"prompt_differs": not is_same}


async def _judge_all(args: Namespace, answers: list[Answer]) -> list[Reply | Skipped]:
    turns = asyncio.Semaphore(args.concurrency)
    num_tokens = sum(len(answer.token_ids) for answer in answers)
    client = Client(args.url, args.api_key)
    with progress("auditing", num_tokens, unit=" tokens") as bar:

        async def in_turn(answer: Answer) -> Reply | Skipped:
            async with turns:
                result = await _judge(client, args, answer)
            bar.update(len(answer.token_ids))
            return result

        return await asyncio.gather(*map(in_turn, answers))


def pooled(results: list[Reply], margin_limit: float | None = None) -> dict[str, Any]:
    """Fraud is too many failed answers, or too many misses among all their tokens.

    The first finds an executor that cheats now and then. The second finds one that
    cheats so slightly, or in answers so short, that each passes alone. So does a
    limit on their mean margin, which is sharper but needs calibrating.
    """
    scored = [result for result in results if "fault" not in result]
    num_tokens = sum(result["n_tokens"] for result in scored)
    num_misses = sum(result["n_misses"] for result in scored)
    miss_rate = max((result["miss_rate"] for result in scored), default=0)
    margins = sum(result["mean_margin"] * result["n_tokens"] for result in scored)
    num_failed = sum(not result["passed"] for result in results)
    most_failed = verdicts.fraud_cutoff(len(results), _FAILURES) - 1
    most_misses = audits.allowance(num_tokens, miss_rate)
    mean_margin = margins / max(num_tokens, 1)
    is_wide = margin_limit is not None and mean_margin > margin_limit
    is_fraud = num_failed > most_failed or num_misses > most_misses or is_wide
    return {
        "n_answers": len(results),
        "n_failed": num_failed,
        "n_failed_allowed": most_failed,
        "n_tokens": num_tokens,
        "n_misses": num_misses,
        "n_misses_allowed": most_misses,
        "max_gap": max((result["max_gap"] for result in scored), default=0),
        "mean_margin": mean_margin,
        "margin_limit": margin_limit,
        "fraud_detected": is_fraud,
    }


def _failure(result: Reply) -> tuple[str, str]:
    choice = f", choice {result['choice']}" if result["choice"] else ""
    if "fault" in result:
        cause = result["fault"]
    elif result["n_past_stop"]:
        cause = f"{result['n_past_stop']:,} tokens come after it should have stopped"
    else:
        cause = (
            "{n_misses:,} misses in {n_tokens:,} tokens ({n_misses_allowed:,} allowed),"
            " largest gap {max_gap:.1f} ({gap_limit:g} allowed)"
        ).format_map(result)
    return f"record {result['record']}{choice}", cause


def _rows(verdict: dict[str, Any], results: list[Reply], num_skipped: int) -> Rows:
    def counted(name: str) -> tuple[str, str]:
        return name, f"{verdict[name]:,} ({verdict[f'{name}_allowed']:,} allowed)"

    size = "{n_answers:,} answers, {n_tokens:,} tokens".format_map(verdict)
    limit = verdict["margin_limit"]
    allowed = "" if limit is None else f" ({limit:g} allowed)"
    failed = [result for result in results if not result["passed"]]
    return [
        ("audited", size + (f"; {num_skipped:,} skipped" if num_skipped else "")),
        counted("n_failed"),
        *map(_failure, failed[: verdicts.NUM_SHOWN]),
        counted("n_misses"),
        ("max_gap", f"{verdict['max_gap']:.1f}"),
        ("mean_margin", f"{verdict['mean_margin']:.3g}{allowed}"),
        ("fraud_detected", str(verdict["fraud_detected"]).lower()),
    ]


def _tell_skipped(args: Namespace, skipped: list[Skipped]) -> None:
    causes = Counter(each.cause for each in skipped)
    for cause, count in causes.most_common(verdicts.NUM_SHOWN):
        numbers = verdicts.some([s.record for s in skipped if s.cause == cause], count)
        tell("note", f"{args.file}: skipped record {numbers}: {cause}")


def run(args: Namespace) -> Report:
    answers, skipped = chats.read(args.file)
    judged = asyncio.run(_judge_all(args, answers))
    results = [each for each in judged if not isinstance(each, Skipped)]
    skipped += [each for each in judged if isinstance(each, Skipped)]
    skipped.sort(key=lambda each: each.record)
    _tell_skipped(args, skipped)
    if not results:
        raise CommandError(f"{args.file} has no answer that can be audited")
    if count := sum(result.get("prompt_differs", 0) for result in results):
        tell(
            "note",
            f"for {count:,} answers the executor ran another prompt than this server "
            "builds; compare their chat templates before you rely on the verdict",
        )
    verdict = pooled(results, args.margin_limit)
    fields = {"file": str(args.file), **verdict, "answers": results}
    fields["skipped"] = list(map(vars, skipped))
    rows = _rows(verdict, results, len(skipped))
    return Report(fields, rows, verdicts.exit_of(verdict))
