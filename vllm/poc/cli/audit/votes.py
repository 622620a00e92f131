"""How the network's validators would vote on an answer that holds its logprobs."""

from argparse import Namespace
from dataclasses import asdict

from pydantic import BaseModel, ValidationError

from vllm.fork.commands.client import Client, Reply
from vllm.gonka import scoring
from vllm.gonka.models import chat_rules, key_in
from vllm.poc.cli import positions
from vllm.poc.cli.audit import doubts
from vllm.poc.cli.audit.chats import Answer, Unfit
from vllm.poc.cli.audit.replays import Impossible, replay


class _Sampler(BaseModel):
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0


def _is_narrow(answer: Answer) -> bool:
    given = {key: value for key, value in answer.request.items() if value is not None}
    return scoring.is_narrow(**dict(_Sampler.model_validate(given)))


async def vote(client: Client, args: Namespace, answer: Answer) -> Reply:
    """Raises `Unfit` if the network could not score the answer."""
    try:
        theirs = positions.parse(answer.positions)
    except ValidationError:
        raise Unfit("its logprobs need top entries, and token ids as tokens") from None
    key = args.network or key_in(str(answer.request.get("model")))
    tokens = positions.claim(theirs)
    invalid = {"rules": key, "valid": False, "nearness": None}
    try:
        reply = await replay(client, args, answer, tokens, echo=False)
    except Impossible as fault:
        return invalid | {"fault": str(fault)}
    found = reply["choices"][0]["logprobs"]["content"][: len(theirs)]
    if len(found) < len(theirs):
        return invalid | {"fault": "it goes on after it should have stopped"}
    ours, mode = positions.parse(found), reply["logprobs_mode"]
    result = positions.vote(chat_rules(key), theirs, ours, mode, _is_narrow(answer))
    if not result.is_valid and (cause := doubts.vote_doubt(answer)):
        raise Unfit(cause)
    figures = asdict(result) | {"logprobs_mode": mode}
    return invalid | {"valid": result.is_valid, "nearness": result.nearness} | figures
