"""Payloads, the SDK on loopback, and Transformers' view of a sample."""

from contextlib import contextmanager

import pytest

from tests.support.checks import PROMPT
from tests.support.receiver import wait_until

KEY = "tml-key"
TOLERANCE = 1e-3


def payload(prompt=PROMPT, num_samples=1, params=None, **fields):
    return {
        "prompt": {"chunks": [{"tokens": prompt}]},
        "num_samples": num_samples,
        "sampling_params": {"max_tokens": 8, "stop": []} | (params or {}),
    } | fields


def tokens_of(result):
    return [tuple(sequence["tokens"]) for sequence in result["sequences"]]


def generate_reply(tokens=(7, 8), finish_reason="length", **fields):
    """What `/inference/v1/generate` answers."""
    content = [{"token_id": token, "logprob": -token / 8} for token in tokens]
    choice = {
        "token_ids": list(tokens),
        "logprobs": {"content": content},
        "finish_reason": finish_reason,
    }
    return {"choices": [choice]} | fields


@contextmanager
def service_client(url, api_key=KEY):
    """The SDK would otherwise talk to its makers' service."""
    import tinker

    assert url.startswith("http://127.0.0.1:")
    service = tinker.ServiceClient(base_url=url, api_key=api_key)
    try:
        yield service
    finally:
        service.close("success").result(60)


def sdk_sample(client, prompt=PROMPT, num_samples=1, params=None, **options):
    from tinker import types

    params = types.SamplingParams(**{"max_tokens": 8, "stop": []} | (params or {}))
    prompt = types.ModelInput.from_ints(prompt)
    return client.sample(prompt, num_samples, params, **options)


def wait_for_requests(server, busy):
    def num_requests():
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        return sum(map(server.metric, names))

    wait_until(lambda: bool(num_requests()) == busy)


def distributions(oracle, tokens):
    """Row i holds the logprobs of what follows token i."""
    import torch

    with torch.no_grad():
        return oracle.model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_sample_logprobs(oracle, prompt, tokens, logprobs):
    rows = distributions(oracle, [*prompt, *tokens])[len(prompt) - 1 :]
    expected = [rows[i, token].item() for i, token in enumerate(tokens)]
    assert expected
    assert logprobs == pytest.approx(expected, abs=TOLERANCE)


def assert_prompt_logprobs(oracle, prompt, logprobs, last_n=None):
    first = len(prompt) - last_n if last_n else 1
    assert logprobs[:first] == [None] * first
    assert_sample_logprobs(oracle, prompt[:first], prompt[first:], logprobs[first:])


def assert_top_logprobs(oracle, prompt, k, rows, last_n=None):
    first = len(prompt) - last_n if last_n else 1
    assert rows[:first] == [None] * first
    values, ids = distributions(oracle, prompt)[first - 1 : -1].topk(k)
    assert [[token for token, _ in row] for row in rows[first:]] == ids.tolist()
    found = [logprob for row in rows[first:] for _, logprob in row]
    assert found == pytest.approx(values.flatten().tolist(), abs=TOLERANCE)
