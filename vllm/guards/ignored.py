"""Refuse a field if ignoring it would pass another answer off as the one asked for."""

from argparse import Namespace
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError
from vllm.fork.conventions import conventions
from vllm.fork.paths import CHAT
from vllm.fork.unknown_keys import CLAIM_FIELDS
from vllm.guards.refusal import Refusal

# Upstream has removed these, and would answer without the constraint.
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_LOST_IN_BEAM_SEARCH = (
    "structured_outputs",
    "logit_bias",
    "bad_words",
    "stop",
    "stop_token_ids",
    "min_tokens",
)


def _given(body: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    return [f for f in fields if body.get(f) is not None and body[f] is not False]


def _lost_in_beam_search(body: dict[str, Any]) -> list[str]:
    lost = [field for field in _LOST_IN_BEAM_SEARCH if body.get(field)]
    if body.get("response_format") not in (None, {"type": "text"}):
        lost.append("response_format")
    if body.get("tool_choice") not in (None, "none", "auto"):
        lost.append("tool_choice")
    return lost


def check(body: dict[str, Any], is_chat: bool, args: Namespace) -> None:
    """`body` is that of a route that runs the model."""
    is_replay = is_chat and bool(_given(body, CLAIM_FIELDS))
    if not conventions().refuses_unread_fields:
        # A fresh answer must still not pass for a replay. A 400 would tell the caller
        # to accept the claim unchecked.
        if is_replay and not args.enable_replay:
            message = "This node cannot run a replay without --enable-replay"
            raise GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE)
        return
    asked = _given(body, (*CLAIM_FIELDS, "audit"))
    if body.get("logprobs_mode") not in (None, args.logprobs_mode):
        asked.append("logprobs_mode")
    if asked and not (is_chat and args.enable_replay):
        # No `parameter`: `enforced_tokens` there tells an auditor of a false claim.
        raise Refusal(
            f"{asked[0]} is read only by {CHAT}, on a server with --enable-replay."
        )
    if is_replay:  # It is never refused for a setting of the answer that it replays.
        return
    for field in _given(body, tuple(f"guided_{name}" for name in _GUIDED)):
        successor = field.replace("guided_", "structured_outputs.")
        raise Refusal.of(field, f"no longer exists: use {successor}")
    if body.get("use_beam_search") is True:
        for field in _lost_in_beam_search(body):
            raise Refusal.of(field, "cannot be combined with use_beam_search")
