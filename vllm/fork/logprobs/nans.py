"""A request whose scores are NaN ends as an error, whichever route it came by.

JSON has no NaN. Upstream's routes write null or -9999 for it, or fail with a 400. And a
request without logprobs gets arbitrary tokens, as if the model had chosen them.
"""

from typing import TYPE_CHECKING

import numpy as np

from vllm.exceptions import GenerationError
from vllm.v1.engine import EngineCoreOutput

if TYPE_CHECKING:
    from vllm.v1.engine.output_processor import RequestOutputCollector

MESSAGE = (
    "The model gave NaN in place of scores: its weights or activations overflowed or "
    "are damaged, or forced tokens led to a step where the constraints allow none"
)


def _holds_nan(output: EngineCoreOutput) -> bool:
    if output.num_nans_in_logits:  # `vllm.guards.stale_nans` sets it in every step.
        return True
    # A logit of infinity is NaN as a logprob, and JSON lacks it too.
    sampled = output.new_logprobs
    if sampled is not None and not (sampled.logprobs < np.inf).all():
        return True
    prompt = output.new_prompt_logprobs_tensors
    tensors = (
        None if prompt is None else prompt.logprobs,
        output.prompt_token_id_logprobs,
        output.pooling_output,
    )
    return any(tensor is not None and tensor.isnan().any() for tensor in tensors)


def report(output: EngineCoreOutput, queue: "RequestOutputCollector | None") -> None:
    """The queue's reader raises the error, and aborts the request.

    The offline `LLM` has no queue, and gets its floats as they are.
    """
    if queue is not None and _holds_nan(output):
        queue.put(GenerationError(MESSAGE))
