"""Refuse what cannot be sent to the engine core, which takes MessagePack."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.guards.refusal import Refusal
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, bytestr

_FIELDS = EngineCoreRequest.__struct_fields__
_RULES: dict[type[Exception], str] = {
    OverflowError: "may hold only integers from -2**63 to 2**64 - 1",
    UnicodeEncodeError: "must be valid Unicode, with no lone surrogate",
    RecursionError: "is nested too deeply",
    TypeError: "must be made of plain Python types",
}


def _broken_rule(value: Any) -> str | None:
    try:
        MsgpackEncoder().encode(value)
    except tuple(_RULES) as error:
        # An engine in the caller's process takes any object, as in `extra_args`.
        if isinstance(error, TypeError) and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            return None
        return next(rule for kind, rule in _RULES.items() if isinstance(error, kind))
    return None


def unsendable(value: Any, name: str) -> Iterator[Refusal]:
    """A refusal for each innermost field of `value` that cannot be encoded."""
    if rule := _broken_rule(value):
        if isinstance(value, msgspec.Struct):
            for field in value.__struct_fields__:
                yield from unsendable(getattr(value, field), field)
        else:
            yield Refusal.of(name, rule)


def rehearse(request: EngineCoreRequest) -> None:
    """Raise unless the core could decode `request`. Its prompt is checked upstream."""
    light = msgspec.structs.replace(
        request,
        prompt_token_ids=None,
        prompt_embeds=None,
        prompt_is_token_ids=None,
        mm_features=None,
    )
    try:
        frames = MsgpackEncoder().encode(light)
    except tuple(_RULES):
        for refusal in unsendable(light, "request"):
            raise refusal from None
        return
    try:
        MsgpackDecoder(EngineCoreRequest).decode(frames)
    except msgspec.ValidationError as error:
        raise _explain(error) from None


def _explain(error: Exception) -> VLLMValidationError:
    if isinstance(error, VLLMValidationError):
        return error
    # As in "Expected `int`, got `float` - at `$[3].max_tokens`".
    if found := re.fullmatch(r"(.*) - at `\$\[(\d+)\](?:\.(\w+))?.*`", str(error)):
        cause, index, inner = found.groups()
        return Refusal.of(inner or _FIELDS[int(index)], f"is invalid: {cause}")
    return Refusal(f"The engine could not decode the request: {error}")


def decode(
    decoder: MsgpackDecoder,
    frames: Sequence[bytestr],
    refuse: Callable[[EngineCoreRequest, VLLMValidationError], None],
) -> EngineCoreRequest | None:
    """The request in `frames`. If they hold none, their sender is refused."""
    try:
        return decoder.decode(frames)
    except Exception as error:
        refuse(_sender(frames), _explain(error))
        return None


def _sender(frames: Sequence[bytestr]) -> EngineCoreRequest:
    """A stub request with those of the sender's ids that can be read."""
    request = EngineCoreRequest("", None, None, None, None, 0.0, None, None, None)
    with suppress(msgspec.DecodeError, RecursionError):
        values = MsgpackDecoder(list[msgspec.Raw]).decode(frames)
        raw = dict(zip(_FIELDS, values, strict=False))
        for field, kind in (("request_id", str), ("client_index", int)):
            if field in raw:
                setattr(request, field, msgspec.msgpack.decode(raw[field], type=kind))
    return request
