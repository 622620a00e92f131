"""The verdict on one answer: the server's audit of its ids, and what the log adds."""

from argparse import Namespace

from vllm.fork.commands.client import Client, Reply
from vllm.fork.commands.report import CommandError
from vllm.gonka import audits
from vllm.gonka.models import chat_rules
from vllm.poc.cli.audit import doubts, texts
from vllm.poc.cli.audit.chats import Answer, Unfit, message_of
from vllm.poc.cli.audit.replays import Impossible, replay

_FEW_LOGPROBS = {
    "top_logprobs": 1,
    "logprobs_mode": "raw_logprobs",  # Processed ones may be NaN in a forged answer.
    "logprob_token_ids": None,
}
_LIMITS = ("max_completion_tokens", "max_tokens")
# A context's length is a multiple of one of these.
_ROUND = (256, 1000)


def _thresholds(args: Namespace) -> dict[str, float]:
    """The server fills in the others, by its model."""
    given = {"miss_rate": args.miss_rate, "gap_limit": args.gap_limit}
    rules = chat_rules(args.network)
    usual = {name: getattr(rules, name) for name in given if args.network}
    return usual | {name: value for name, value in given.items() if value is not None}


def _is_sampled(verdict: Reply) -> bool:
    """Whether the tokens pass, apart from where they end."""
    names = "n_tokens", "n_misses", "max_gap", "miss_rate", "gap_limit"
    return not verdict["n_past_stop"] and audits.passes(
        *map(verdict.__getitem__, names)
    )


async def _audited(client: Client, args: Namespace, answer: Answer) -> Reply:
    if answer.token_ids is None:
        # Logprobs cannot stand in: a token written "12" may be an id or a text.
        raise Unfit("its response has no token_ids; ask with return_token_ids")
    tokens = [{"token": token_id} for token_id in answer.token_ids]
    replies = []
    for seed in answer.seeds:
        fields = _FEW_LOGPROBS | {"seed": seed, "audit": _thresholds(args)}
        replies.append(await replay(client, args, answer, tokens, **fields))
        if "end_gap" not in replies[-1].get("audit", ()):
            raise CommandError(
                f"{client.name} cannot audit; start this release with --enable-replay"
            )
    return min(replies, key=lambda reply: reply["audit"]["mean_margin"])


def _fills_context(args: Namespace, answer: Answer, length: int) -> bool:
    """Whether the executor's context, which may be shorter, explains an early end."""
    if answer.finish_reason != "length":
        return False
    if args.max_model_len is not None:
        return length == args.max_model_len
    has_limit = any(answer.request.get(name) is not None for name in _LIMITS)
    if has_limit and all(length % step for step in _ROUND):
        return False
    raise Unfit("it may have filled a shorter context; --max-model-len tells")


def _judged(args: Namespace, answer: Answer, reply: Reply) -> Reply:
    verdict, request = reply["audit"], answer.request
    text, prompt = verdict.pop("text"), reply["prompt_token_ids"]
    del verdict["gaps"]
    verdict["prompt_differs"] = answer.prompt_token_ids not in (None, prompt) or (
        answer.num_prompt_tokens not in (None, len(prompt))
    )
    if verdict["n_past_stop"]:
        return verdict
    ours = message_of(reply["choices"][0]).without_echo(request)
    given = answer.message.without_echo(request) if answer.message else ours

    if answer.is_interrupted:
        if _is_sampled(verdict):
            raise Unfit("it was interrupted before its end")
    elif answer.miscount:
        return verdict | {"passed": False, "fault": answer.miscount}
    elif not texts.agree(given, ours, text, answer.is_whole):
        return verdict | {"passed": False, "fault": "its text is not that of its ids"}

    if not verdict["passed"] and _is_sampled(verdict):
        length = len(prompt) + verdict["n_tokens"]
        if _fills_context(args, answer, length):
            return verdict | {"passed": True, "end_gap": None}
    if not verdict["passed"] and (
        cause := doubts.doubt(answer, verdict["prompt_differs"])
    ):
        if not (breach := doubts.breach(request, given, answer.is_whole)):
            raise Unfit(cause)
        verdict["fault"] = f"it breaks its schema: {breach}"
    return verdict


async def judge(client: Client, args: Namespace, answer: Answer) -> Reply:
    """Raises `Unfit` if the answer can neither pass nor fail."""
    try:
        return _judged(args, answer, await _audited(client, args, answer))
    except Impossible as fault:
        return {"passed": False, "fault": str(fault)}
