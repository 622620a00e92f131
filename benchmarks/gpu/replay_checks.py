"""Replays and audits of chat on a running server, against the oracle."""

from typing import Any

import numpy as np

from benchmarks.gpu.results import Check, at_most
from benchmarks.gpu.subject import Answer, Subject
from tests.replay import network
from tests.replay.oracle import scores

_WAYS = ("one-pass", "stepwise")
_PROCESSED = {
    "logprobs_mode": "processed_logprobs",
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "logit_bias": {"64": 1},
    "bad_words": ["ab"],
    "min_tokens": 4,
    # It allows token 0, which is all that the null GPU samples.
    "structured_outputs": {"regex": "[!-z]{99}"},
}


def _request(subject: Subject, **fields: Any) -> dict[str, Any]:
    plain = {"max_tokens": 24, "temperature": 1, "logprobs_mode": "raw_logprobs"}
    return network.chat(subject.server, **plain | fields)


def _chat(subject: Subject, body: dict[str, Any]) -> Answer:
    reply = subject.server.ok(network.CHAT, body)
    [choice] = reply["choices"]
    logprobs = [position["logprob"] for position in network.positions(choice)]
    return Answer(reply["prompt_token_ids"], choice["token_ids"], logprobs)


def _replay(subject: Subject, body: dict[str, Any], of: Answer, way: str) -> Answer:
    """With another seed, so that only forcing can bring the tokens back."""
    fields = network.enforce(of.tokens) | {"seed": 1234, "replay_mode": way}
    return _chat(subject, body | fields)


def replay(subject: Subject) -> Check:
    body = _request(subject)
    executed = _chat(subject, body)
    yield subject.logprobs("the executor", [executed])
    for way in _WAYS:
        replayed = _replay(subject, body, executed, way)
        yield f"a {way} replay has its tokens", replayed.tokens == executed.tokens
        yield subject.logprobs("that replay", [replayed])

    body = _request(subject, **_PROCESSED)
    executed = _chat(subject, body | {"top_k": 20})
    # These cuts lie far from the executor's tokens, so rounding moves none across one.
    body |= {"top_k": 80, "top_p": 0.99}
    passed, stepped = (_replay(subject, body, executed, way) for way in _WAYS)
    errors = np.abs(np.subtract(passed.logprobs, stepped.logprobs))
    title = "the two ways apart, with penalties and a grammar"
    yield at_most(title, errors, 2 * subject.limits.logprob)


def audit(subject: Subject) -> Check:
    """A gap is a difference of two logprobs, so it may be off by twice as much."""
    body, limit = _request(subject, ignore_eos=True), 2 * subject.limits.logprob
    executed = _chat(subject, body)
    logprobs = executed.expected(subject.oracle).numpy()

    def oracles_gaps(seed: int) -> np.ndarray:
        noised = scores(logprobs, seed)
        return noised.max(1) - noised[range(len(noised)), executed.tokens]

    yield at_most("gaps of the sampled tokens", oracles_gaps(body["seed"]), limit)
    for whose, seed in [("the executor's", body["seed"]), ("another", 2**62 + 5)]:
        verdict = network.audit(subject.server, body, executed.tokens, seed=seed)
        errors = np.abs(verdict["gaps"] - oracles_gaps(seed))
        yield at_most(f"error of the audit's gaps for {whose} seed", errors, limit)
    yield "that other seed fails the audit", not verdict["passed"]
