"""Run a planned replay on the engine.

Its 200 is a vote on the executor and its 400 a pass, so a fault of this node must be
neither. Nor may this node's rounding convict: a prefill can put a forced token just
outside top-k or top-p, where the token reads as masked. If that would break the
network's support rule, the replay is run again step by step, as the executor ran it.
"""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace
from typing import Any

from vllm.exceptions import RetryableRequestError
from vllm.fork import pace
from vllm.fork.access import Access
from vllm.gonka import scoring
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.replay.service import deltas
from vllm.replay.service.planning import Replay
from vllm.sampling_params import RequestOutputKind

Results = AsyncGenerator[RequestOutput, None]
_BLOCK = 128


async def undisturbed(
    results: AsyncIterator[RequestOutput], access: Access, num_perturbations: int
) -> Results:
    async for result in results:
        # Upstream would answer 200 with too few tokens.
        if any(output.finish_reason == "abort" for output in result.outputs):
            raise RetryableRequestError("The replay was aborted before its end")
        # A paused replay keeps the rows that it has scored, across switches too.
        if access.num_perturbations != num_perturbations:
            raise RetryableRequestError("The weights changed during the replay")
        yield result


async def _breaks_support(replay: Replay, output: CompletionOutput) -> bool:
    if output.cumulative_logprob != -math.inf:
        return False
    count, tokens, params = 0, output.token_ids, replay.params
    positions: Any = output.logprobs
    async for block in pace.blocks(min(replay.num_claimed, len(tokens)), _BLOCK):
        for index in range(block.start, block.stop):
            count += positions[index][tokens[index]].logprob == -math.inf
    sampler = params.temperature, params.top_k, params.top_p, params.min_p
    return count > scoring.most_masked(replay.num_claimed, scoring.is_narrow(*sampler))


async def generate(
    engine: Any, replay: Replay, prompt: Any, params: Any, *args: Any, **kwargs: Any
) -> Results:
    """Like the engine's `generate`. After one pass, each choice comes whole."""

    def run(replay: Replay, params: Any) -> Results:
        results = engine.generate(replay.plan.on(prompt), params, *args, **kwargs)
        return undisturbed(results, Access.of(engine), replay.num_perturbations)

    if not replay.in_one_pass:
        async for result in run(replay, params):
            yield result
        return
    bare = deltas.without_text(params)
    results = [result async for result in run(replay, bare)]
    # Every choice has the same tokens.
    if replay.may_step and await _breaks_support(replay, results[0].outputs[0]):
        bare.output_kind = RequestOutputKind.FINAL_ONLY
        stepped = replace(replay, in_one_pass=False)
        results = [result async for result in run(stepped, bare)]
    for result in results:
        await deltas.add_text(result, params, engine.renderer.tokenizer)
        yield result
