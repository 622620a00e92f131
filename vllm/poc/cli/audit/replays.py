"""Send an answer to the server as a replay."""

from argparse import Namespace
from http import HTTPStatus
from typing import Any

from vllm.fork.commands.client import WORK_SECONDS, Client, Refused, Reply
from vllm.fork.commands.report import CommandError
from vllm.poc.cli.audit.chats import Answer, Unfit

_CHAT = "/v1/chat/completions"
# These shape only the reply.
_WHOLE_REPLY = {
    "stream": False,
    "stream_options": None,
    "logprobs": True,
    "prompt_logprobs": None,
    "replay_mode": None,
    "audit": None,
}
# One record can cause these. Any other status is the server's, and ends the command.
_OF_ONE_RECORD = HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR
_CANNOT_REPLAY = "on a server with --enable-replay"


class Impossible(Exception):
    """No honest node could have given these tokens."""


async def replay(
    client: Client, args: Namespace, answer: Answer, tokens: list[Any], **fields: Any
) -> Reply:
    """Raises `Impossible`, or `Unfit` if the server cannot run this one."""
    body = answer.request | _WHOLE_REPLY | fields
    body["enforced_tokens"] = {"tokens": tokens}
    body |= {"model": args.model} if args.model else {}
    try:
        return await client.call(_CHAT, body, needs="choices", seconds=WORK_SECONDS)
    except Refused as refusal:
        match refusal.status, refusal.reply.get("error"):
            case HTTPStatus.BAD_REQUEST, {"param": "enforced_tokens", "message": fault}:
                raise Impossible(fault) from None
            case HTTPStatus.NOT_FOUND, {"param": "model"}:
                raise CommandError(f"{refusal} (--model sets the name)") from None
        if refusal.status not in _OF_ONE_RECORD or _CANNOT_REPLAY in str(refusal):
            raise
        raise Unfit(str(refusal)) from None
