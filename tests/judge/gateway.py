"""The gateway: it sends chat to an executor, and has a validator replay the answer."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import requests

from tests.judge import rules
from tests.judge.ledger import MODEL, PATIENCE_SECONDS, Harm, Host, Ledger

Body = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def chat(seed: int, **fields: Any) -> Body:
    """A request with all that the gateway adds to a user's."""
    return {
        "model": MODEL,
        "messages": [{"role": "user", "content": f"Tell me story number {seed}."}],
        "max_tokens": 24,
        "seed": seed,
        "logprobs": True,
        "top_logprobs": 5,
        "logprobs_mode": "processed_logprobs",
        "return_token_ids": True,
    } | fields


@dataclass
class Reply:
    """A whole reply or a stream. An error event counts as the status in its `code`."""

    status: int
    error: Any = None
    positions: list[rules.Position] = field(default_factory=list)
    """Those of the first choice."""
    finish_reasons: set[str] = field(default_factory=set)
    has_usage: bool = False
    is_closed: bool = True
    """A stream is closed by `[DONE]`, and a whole 503 by `Retry-After`."""

    def add(self, chunk: Body) -> None:
        self.has_usage |= bool(chunk.get("usage"))
        for choice in chunk.get("choices", ()):
            self.finish_reasons |= {choice.get("finish_reason")} - {None}
            entries = (choice.get("logprobs") or {}).get("content") or ()
            for entry in entries if choice["index"] == 0 else ():
                top = {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
                self.positions += [
                    rules.Position(entry["token"], entry["logprob"], top)
                ]

    def of_error(self, key: str) -> Any:
        return self.error.get(key) if isinstance(self.error, dict) else None

    @property
    def round_event(self) -> str | None:
        """What a round did to the request, if the reply says so in the agreed form."""
        if self.status != 503 or not self.is_closed or self.has_usage:
            return None
        if self.of_error("type") == "poc_preempted":
            return "preempted"
        # A stream that has begun when it is refused has this in its event's message.
        return "turned away" if "poc_generation_active" in str(self.error) else None

    def __str__(self) -> str:
        return f"{self.status} {self.error or ''}".strip()


def _from_events(lines: Iterable[bytes]) -> Reply:
    reply = Reply(200, is_closed=False)
    for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
        reply.is_closed = data == b"[DONE]"
        if reply.is_closed:
            continue
        if error := (event := json.loads(data)).get("error"):
            reply.status, reply.error = error["code"], error
        reply.add(event)
    return reply


def send(host: Host, request: Body) -> Reply:
    path = CHAT if "messages" in request else COMPLETIONS
    try:
        response = requests.post(
            host.url + path, json=request, timeout=PATIENCE_SECONDS
        )
        if response.ok and request.get("stream"):
            return _from_events(response.content.split(b"\n"))
        body = response.json()
    except requests.RequestException as error:
        return Reply(502, str(error))
    is_closed = response.ok or response.headers.get("Retry-After") == "1"
    reply = Reply(response.status_code, body.get("error"), is_closed=is_closed)
    reply.add(body)
    return reply


@dataclass(frozen=True)
class Answer:
    executor: Host
    request: Body
    positions: list[rules.Position]


def _form(request: Body) -> str:
    return "streamed" if request.get("stream") else "whole"


class Gateway:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.round_is_due = False
        """Only then may a host blame a round."""

    def _is_excused(self, request: Body, reply: Reply) -> bool:
        if not (self.round_is_due and reply.round_event):
            return False
        self._ledger.note(f"{reply.round_event}, {_form(request)}")
        return True

    def execute(self, host: Host, request: Body) -> Answer | None:
        """The published answer. Every request is one that the network serves."""
        reply, charge = send(host, request), self._ledger.charge
        if self._is_excused(request, reply):
            return None
        if reply.status != 200:
            charge(Harm.MISS, host, f"chat got {reply}")
        elif "abort" in reply.finish_reasons:
            charge(Harm.CONVICTION, host, "an aborted answer was published")
        elif not (reply.is_closed and reply.has_usage and reply.finish_reasons):
            charge(Harm.MISS, host, "an answer broke off")
        elif not all(t.isdecimal() for p in reply.positions for t in (p.token, *p.top)):
            charge(Harm.CONVICTION, host, "a token is not written as its id")
        elif "messages" in request:
            return Answer(host, request, reply.positions)
        return None

    def replay(self, answer: Answer, validator: Host, streamed: bool) -> None:
        tokens = [{"token": p.token, "top_tokens": [*p.top]} for p in answer.positions]
        request = {k: v for k, v in answer.request.items() if k not in (*STREAMED, "n")}
        request |= STREAMED if streamed else {}
        # The prompt of an empty answer is sent as it is, and any 200 convicts.
        request |= {"enforced_tokens": {"tokens": tokens}} if tokens else {}
        reply = send(validator, request)
        if self._is_excused(request, reply):
            return
        if reply.status == 400 and reply.of_error("param") == "enforced_tokens":
            cause = "its tokens were refused"
        elif reply.status in (400, 422) and not tokens:
            cause = None
        elif reply.status in (400, 422) or reply.status >= 500:
            self._ledger.charge(Harm.LOST_VOTE, validator, f"a replay got {reply}")
            return
        elif reply.status != 200:
            cause = f"a replay got {reply}, which reads as no logprobs"
        elif not (reply.is_closed and reply.has_usage):
            self._ledger.charge(Harm.LOST_VOTE, validator, "a replay broke off")
            return
        elif not tokens:
            cause = "its answer was empty, and the validator's is not"
        else:
            rule = rules.broken_rule(request, answer.positions, reply.positions)
            cause = rule and f"a replay broke the rule of {rule}"
        if cause:
            self._ledger.charge(Harm.CONVICTION, answer.executor, cause)
        else:
            self._ledger.note(f"replay passed, {_form(request)}")
