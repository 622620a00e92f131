"""Check and normalise a request before the engine takes it.

Every route and the offline `LLM` pass through the input processor, which calls `screen`
before upstream's checks and `admit` after them. The engine core calls `settle` again,
for requests made elsewhere: nonces, and those of other front ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.fork.conventions import conventions
from vllm.guards import grammar_options, limits, schemas, wire
from vllm.guards.refusal import Refusal
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import _SAMPLING_EPS, SamplingParams
from vllm.v1.engine import EngineCoreRequest

if TYPE_CHECKING:
    from vllm.renderers import BaseRenderer

# A trace (`trace_decode_token_ids`) forces a request's tokens, so it can do without
# these fields. Each is listed with the private fields that upstream derives from it.
_MOOT_UNDER_A_TRACE: dict[str, tuple[str, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ("_bad_words_token_ids",),
    "extra_args": (),
    "logit_bias": (),
    "repetition_detection": (),
    "seed": ("_seed_was_minus_one",),
    "stop": (),
    "stop_token_ids": ("_all_stop_token_ids", "_stop_token_ids_set"),
    "stream_interval": (),
    "structured_outputs": (),
    "thinking_token_budget": (),
    "top_k": (),
}
_LEAST_TOP_P = float(np.finfo(np.float32).tiny)


def _enforce(
    params: SamplingParams, check: Callable[[SamplingParams], Iterator[Refusal]]
) -> None:
    """Raise the first violation, or drop its field if the answer does not need it.

    The network's validator counts a refused replay as a pass, so a cheating executor
    must not be able to cause a refusal.
    """
    for refusal in check(params):
        field = refusal.parameter or ""
        is_unread = field == "extra_args" and not conventions().refuses_unread_fields
        is_moot = params.trace_decode_token_ids and field in _MOOT_UNDER_A_TRACE
        if not (is_unread or is_moot):
            raise refusal
        defaults = SamplingParams()
        for name in (field, *_MOOT_UNDER_A_TRACE[field]):
            setattr(params, name, getattr(defaults, name))


def screen(params: SamplingParams | PoolingParams) -> SamplingParams | PoolingParams:
    """Refuse unencodable values before they reach a tokenizer or grammar compiler."""
    if isinstance(params, SamplingParams):
        if params.trace_decode_token_ids:
            params = params.clone()  # The caller's object must not lose a field.
        _enforce(params, partial(wire.unsendable, name="sampling_params"))
    return params


@contextmanager
def blaming_the_request(params: Any = None) -> Iterator[None]:
    """Turn the plain errors of upstream's checks, which would be a 500, into a 400."""
    try:
        yield
    except VLLMValidationError as error:
        if isinstance(error.__cause__, KeyError) and isinstance(params, SamplingParams):
            raise schemas.explain_tag(params) or error from None
        raise
    except (ValueError, OverflowError) as error:
        raise Refusal(str(error)) from error


def check_sendable(value: Any, name: str) -> None:
    for refusal in wire.unsendable(value, name):
        raise refusal


def settle(request: EngineCoreRequest, config: VllmConfig) -> None:
    """Raise a `Refusal` unless the workers can run `request`."""
    if (params := request.sampling_params) is None:
        return
    if request.lora_request and config.has_members and request.chat_plan.replay:
        raise Refusal.of("model", "names a member, and a replay needs the base")
    # Upstream does this at construction, but the field may be set later.
    if params.temperature < _SAMPLING_EPS:
        params.temperature = 0.0
    # Likewise, or an in-process engine runs past a model's extra end-of-sequence ids.
    params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
    # A smaller top_p would be 0 in float32, which leaves no token instead of the best.
    params.top_p = max(params.top_p, _LEAST_TOP_P)
    if params.trace_decode_token_ids or conventions().clamps_penalty:
        params.repetition_penalty = limits.safe_penalty(params.repetition_penalty)
    _enforce(params, partial(limits.violations, config=config))


@contextmanager
def _own_limits() -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        if not conventions().blames_own_limits:
            raise
        raise GracefulHTTPError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from None


def admit(
    request: EngineCoreRequest, config: VllmConfig, renderer: "BaseRenderer"
) -> EngineCoreRequest:
    try:
        with _own_limits():
            settle(request, config)
        wire.rehearse(request)
        if (params := request.sampling_params) is not None:
            grammar_options.check(params.structured_outputs)
            schemas.check(params, config.features.strict_schemas, request.request_id)
        embeds = request.prompt_embeds
        # NaN would stay in KV blocks that other requests get next.
        if embeds is not None and not embeds.isfinite().all():
            raise Refusal.of("prompt_embeds", f"must be finite in {embeds.dtype}")
    except (VLLMValidationError, GracefulHTTPError):
        # Rendering recorded this request's media as sent to the engine, but now it
        # never will be.
        renderer.queue_mm_cache_invalidations(
            [item.mm_hash or item.identifier for item in request.mm_features or ()]
        )
        raise
    return request
