"""One server answers chat, and another replays and scores it, as on the network."""

import asyncio
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from vllm.fork.commands.client import WORK_SECONDS, Refused
from vllm.fork.commands.report import CommandError
from vllm.gonka import scoring
from vllm.gonka.models import ChatRules
from vllm.poc.cli import positions
from vllm.poc.cli.checks import Check
from vllm.poc.cli.client import PocClient

_IN_FLIGHT = 16
_PROMPTS = (
    "Explain how a volcano forms.",
    "Write a letter that thanks a neighbour for watering your plants.",
    "Write merge sort in Python, and state its complexity.",
    "Solve 3x² + 7x = 22 step by step.",
    "Raconte une courte histoire sur un phare.",
    "为什么天空是蓝色的?",
    "List five causes of inflation as a JSON array.",
)
_MODES = ("processed_logprobs", "raw_logprobs")
# The first is the widest that the support rule holds to its strict share. The three
# lists' lengths share no factor, so every combination comes up.
_SAMPLERS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0},
    {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0},
    {"temperature": 0.3, "top_k": 20, "top_p": 0.9, "min_p": 0},
)


@dataclass(frozen=True)
class Side:
    client: PocClient
    model: str | None

    async def chat(self, body: dict[str, Any]) -> list[positions.Position]:
        body = body | {"model": self.model}
        reply = await self.client.call(
            "/v1/chat/completions", body, needs="choices", seconds=WORK_SECONDS
        )
        try:
            return positions.parse(reply["choices"][0]["logprobs"]["content"])
        except (ValueError, LookupError, TypeError):
            raise CommandError(
                f"{self.client.name} gave an answer without logprobs by token id, "
                "which the network cannot replay; start it with VLLM_POC_PROFILE=gonka"
            ) from None


async def _vote(
    executor: Side, validator: Side, rules: ChatRules, seed: int, max_tokens: int
) -> scoring.Vote | None:
    """None if the replay convicts before it is scored."""
    mode, sampler = _MODES[seed % len(_MODES)], _SAMPLERS[seed % len(_SAMPLERS)]
    body = sampler | {
        "messages": [{"role": "user", "content": _PROMPTS[seed % len(_PROMPTS)]}],
        "max_tokens": max_tokens,
        "seed": seed,
        "logprobs": True,
        "top_logprobs": 5,
        "logprobs_mode": mode,
        "return_token_ids": True,
    }
    theirs = await executor.chat(body)
    tokens = positions.claim(theirs)
    try:
        ours = await validator.chat(body | {"enforced_tokens": {"tokens": tokens}})
    except Refused as refusal:
        match refusal.status, refusal.reply.get("error"):
            case HTTPStatus.BAD_REQUEST, {"param": "enforced_tokens"}:
                return None
        raise
    ours = ours[: len(theirs)]
    if [each.token for each in ours] != [each.token for each in theirs]:
        return None
    return positions.vote(rules, theirs, ours, mode, scoring.is_narrow(**sampler))


async def check(
    executor: Side, validator: Side, rules: ChatRules, count: int, max_tokens: int
) -> Check:
    turns = asyncio.Semaphore(_IN_FLIGHT)

    async def vote(seed: int) -> scoring.Vote | None:
        async with turns:
            return await _vote(executor, validator, rules, seed, max_tokens)

    votes = [each for each in await asyncio.gather(*map(vote, range(count))) if each]
    num_valid = sum(each.is_valid for each in votes)
    text = f"{num_valid} of {count} answers are valid"
    if len(votes) < count:
        text += f"; {count - len(votes)} were refused, or came back with other tokens"
    if votes:
        text += (
            f"; the lowest similarity is {min(each.similarity for each in votes):.4f} "
            f"(above {rules.similarity:g} needed), and the nearest to a limit takes "
            f"{max(each.nearness for each in votes):.0%} of it"
        )
    return Check(num_valid == count, text)
