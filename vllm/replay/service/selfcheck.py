"""Measure at start-up whether a replay in one pass is exact enough on this card.

A prefill rounds differently from decoding, and a replay's request does not carry the
executor's logprobs, so the server cannot see when that would convict an honest host.
It therefore writes a few answers itself, and scores their one-pass replays as the
network would. An honest host needs most of the *room* that the network's rules leave.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging import INFO, WARNING
from typing import Any, get_args

import numpy as np

from vllm.gonka import scoring
from vllm.gonka.models import ChatRules, chat_rules, key_of
from vllm.inputs import tokens_input
from vllm.logger import init_logger
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput
from vllm.replay.service import stepping
from vllm.replay.service.serving import with_lowest_masked_ids
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils import random_uuid
from vllm.v1.replay import ChatPlan, Mode, ReplayPlan

logger = init_logger(__name__)

_MOST_OF_THE_ROOM = 1 / 3
_PROMPTS = (
    "A volcano forms where",
    "Dear Sam, thank you for",
    "def merge_sort(items):",
    "The history of the railway began",
    "To bake bread, first",
    "Solve 3x + 7 = 22.",
    "Il était une fois",
    "Inflation rises when",
)
# The answers in each mode of logprobs, and their length. A CPU pays for each token.
SIZES, _CPU_SIZES = (16, 48), (2, 4)

Pair = tuple[CompletionOutput, CompletionOutput]
"""An answer and its replay."""


def _top(position: dict[int, Logprob]) -> dict[int, float]:
    entries = with_lowest_masked_ids(position).items()
    ranked = sorted(entries, key=lambda entry: -entry[1].logprob)[:5]
    return {token: max(entry.logprob, scoring.MASKED) for token, entry in ranked}


def room_taken(pairs: list[Pair], rules: ChatRules) -> float:
    """The largest share that these replays take of what any one rule allows.

    The rules forgive a short answer more, so the positions count as one long answer's.
    """
    found, is_masked = [], []
    for answer, replay in pairs:
        rows = answer.token_ids, answer.logprobs or (), replay.logprobs or ()
        for token, theirs, ours in zip(*rows, strict=True):
            assert theirs is not None
            assert ours is not None
            found.append(scoring.distance(_top(theirs), _top(ours)))
            is_masked.append(ours[token].logprob == -math.inf)
    distances = np.array(found)
    shares = [distances.mean() / (1 - rules.similarity)]
    if rules.judges_positions:
        shares.append(np.mean(distances > scoring.CEILING) / scoring.CEILING_SHARE)
        shares.append(np.mean(is_masked) / scoring.SUPPORT_SHARE)
    return float(np.max(shares))


@contextmanager
def _out_of_the_metrics(engine: Any) -> Iterator[None]:
    """The server takes no requests yet, so only the check's own are left out."""
    loggers, engine._logger_ref[0] = engine._logger_ref[0], None
    try:
        yield
    finally:
        engine._logger_ref[0] = loggers


async def _pair(engine: Any, mode: Mode, seed: int, length: int) -> Pair:
    context = engine.model_config.max_model_len
    prompt = engine.renderer.tokenizer.encode(_PROMPTS[seed % len(_PROMPTS)])
    prompt = prompt[: context // 2]
    # The widest sampler that the support rule holds to its strict share.
    params = SamplingParams(
        temperature=0.7,
        top_k=40,
        top_p=0.95,
        seed=seed,
        max_tokens=min(length, context - len(prompt)),
        ignore_eos=True,
        logprobs=5,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )

    async def run(params: SamplingParams, plan: ChatPlan) -> CompletionOutput:
        # With the salt, no request finds these blocks in the prefix cache.
        salted = plan.on(tokens_input(prompt, cache_salt="self-check"))
        [result] = [r async for r in engine.generate(salted, params, random_uuid())]
        return result.outputs[0]

    answer, forced = await run(params, ChatPlan(mode)), params.clone()
    forced.trace_decode_token_ids = list(answer.token_ids)
    return answer, await run(forced, ChatPlan(mode, ReplayPlan(in_one_pass=True)))


async def _measure(engine: Any) -> float:
    config = engine.vllm_config
    is_cpu = config.device_config.device_type == "cpu"
    count, length = _CPU_SIZES if is_cpu else SIZES

    async def in_mode(mode: Mode) -> float:
        pairs = [_pair(engine, mode, seed, length) for seed in range(count)]
        rules = chat_rules(key_of(config.model_config.architecture))
        return room_taken(await asyncio.gather(*pairs), rules)

    with _out_of_the_metrics(engine):
        taken = map(in_mode, get_args(Mode))
        return float(np.max(await asyncio.gather(*taken)))


async def choose_mode(engine: Any) -> None:
    """Make stepping this server's way to replay, unless one pass earns its place."""
    config, start = engine.vllm_config, time.monotonic()
    features = config.features
    if (
        features.self_check == "off"
        or features.replay_mode == "stepwise"
        or stepping.obstacle(config, SamplingParams())
        or engine.renderer.tokenizer is None
        or "generate" not in await engine.get_supported_tasks()
    ):
        return
    try:
        share = await _measure(engine)
        why = f"one pass takes {share:.1%} of the room that the network's rules leave"
    except Exception as error:  # Such as NaN, or a server that allows no logprobs.
        share, why = math.nan, f"one pass could not be measured: {error}"
    if not (is_earned := share < _MOST_OF_THE_ROOM):
        features.replay_mode = "stepwise"
    logger.log(
        INFO if is_earned else WARNING,
        "Replay self-check, %.1f s: replays run %s, as %s",
        time.monotonic() - start,
        "in one pass" if is_earned else "step by step",
        why,
    )
