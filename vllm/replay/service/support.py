"""Keep one pass from convicting an honest executor by the network's support rule.

A prefill rounds differently from decoding, so it can put a forced token just outside
top-k or top-p, where the token reads as masked. If that would break the rule, the
replay is run again step by step, as the executor ran it, and that result is the reply.
"""

import math
from collections.abc import AsyncGenerator, Callable
from typing import Any

from vllm.fork import pace
from vllm.gonka import scoring
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

Generate = Callable[..., AsyncGenerator[RequestOutput, None]]
_BLOCK = 128


async def _num_masked(output: CompletionOutput, num_claimed: int) -> int:
    if output.cumulative_logprob != -math.inf:
        return 0
    count, tokens = 0, output.token_ids
    positions: Any = output.logprobs
    async for block in pace.blocks(min(num_claimed, len(tokens)), _BLOCK):
        for index in range(block.start, block.stop):
            count += positions[index][tokens[index]].logprob == -math.inf
    return count


def stepping_where_needed(generate: Generate, num_claimed: int) -> Generate:
    """Like `generate`, for a replay in one pass. Each choice always comes whole."""

    async def run(
        prompt: Any, params: SamplingParams, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        sampler = params.temperature, params.top_k, params.top_p, params.min_p
        most = scoring.most_masked(num_claimed, scoring.is_narrow(*sampler))

        results = [each async for each in generate(prompt, params, *args, **kwargs)]
        # Every choice has the same tokens.
        if await _num_masked(results[0].outputs[0], num_claimed) > most:
            stepped = params.clone()
            stepped._in_one_pass = False
            stepped.output_kind = RequestOutputKind.FINAL_ONLY
            results = [r async for r in generate(prompt, stepped, *args, **kwargs)]
        for result in results:
            yield result

    return run
