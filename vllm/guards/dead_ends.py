"""Fail a request whose constraints leave no token to sample.

A sampler given a row of minus infinity still returns some token. That token breaks one
of the constraints, so the scheduler can tell, at no cost to the workers.
"""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.fork.conventions import conventions
from vllm.guards.refusal import Refusal
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

# Beyond this, a bias may reach infinity in float32 as the temperature divides it.
MAX_BIAS = 1e34
_CONSTRAINTS = (
    "allowed_token_ids",
    "structured_outputs",
    "logit_bias",
    "bad_words",
    "min_tokens",
)


def refusal(params: SamplingParams, position: int = 0) -> Refusal:
    fields = [field for field in _CONSTRAINTS if getattr(params, field)]
    return Refusal(
        f"No token satisfies {' and '.join(fields)} at output position "
        f"{position}; at least 1 must remain.",
        parameter=next(iter(fields), None),
    )


def _forbids(
    params: SamplingParams, output: Sequence[int], position: int, token: int
) -> bool:
    """Whether `token` may not follow `output[:position]`, ignoring any grammar."""
    if params.allowed_token_ids and token not in params.allowed_token_ids:
        return True
    floor = -MAX_BIAS / max(1.0, params.repetition_penalty)
    if params.logit_bias and params.logit_bias.get(token, 0) < floor:
        return True
    # A grammar that can only stop may do so before `min_tokens`.
    must_go_on = position < params.min_tokens and params.structured_outputs is None
    if must_go_on and token in params.all_stop_token_ids:
        return True
    return any(
        word[-1] == token
        and len(word) <= position + 1
        and output[position + 1 - len(word) : position] == word[:-1]
        for word in params.bad_words_token_ids or ()
    )


def leaves_no_token(
    params: SamplingParams, output: Sequence[int], position: int, vocab_size: int
) -> bool:
    """Whether every token is forbidden, ignoring grammars, which only the core has."""
    candidates = params.allowed_token_ids or range(vocab_size)
    return all(_forbids(params, output, position, token) for token in candidates)


def _is_dead_end(request: Request, position: int, config: VllmConfig) -> bool:
    params, output = request.sampling_params, request.output_token_ids
    assert params is not None
    token = output[position]
    if not _forbids(params, output, position, token):
        return False
    # Traces and thinking budgets force tokens past every constraint.
    if params.trace_decode_token_ids or (
        params.thinking_token_budget is not None
        and config.reasoning_config is not None
        and token in (config.reasoning_config.reasoning_end_token_ids or ())
    ):
        return False
    # A plugin may force a token too, so confirm that no token was left. With a grammar
    # that cannot be confirmed.
    return params.structured_outputs is not None or leaves_no_token(
        params, output, position, config.model_config.get_vocab_size()
    )


def fail_if_reached(
    request: Request, new_token_ids: list[int], config: VllmConfig
) -> RequestError | None:
    """Finish `request` with an error if a token that it just got shows a dead end."""
    params = request.sampling_params
    if params is None or not new_token_ids:
        return None
    # The scheduler has set this status if the grammar rejected a token.
    rejected = request.status == RequestStatus.FINISHED_ERROR
    if not (
        rejected
        or params.allowed_token_ids
        or params.bad_words_token_ids
        or params.logit_bias
    ):
        return None
    end = request.num_output_tokens
    start = end - len(new_token_ids)
    if not (
        rejected or any(_is_dead_end(request, i, config) for i in range(start, end))
    ):
        return None
    request.status = RequestStatus.FINISHED_ERROR
    request.resumable = False
    # The offline `LLM` has no other place to show the error.
    request.stop_reason = message = str(refusal(params, start))
    if conventions().blames_own_limits:
        return RequestError("dead_end", message, retryable=True)
    return RequestError("validation_error", message)
