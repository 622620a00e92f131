"""A real model, on a server that PoC rounds own and that has strict seeds."""

import json
import logging
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.data import SMOLLM2
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until
from tests.support.server import ONE_PROCESS, Server
from tests.tinker import support
from tests.tinker.support import payload, sdk_sample, tokens_of, wait_for_requests

pytestmark = pytest.mark.slow

MODEL = SMOLLM2["model"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    flags = ["--enable-tinker", "--strict-seeds", "--enable-poc", "--poc-priority=poc"]
    with Server(MODEL, *flags, env=ONE_PROCESS, api_key=support.KEY) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    chat = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    return chat["input_ids"]


@pytest.fixture
def client(server):
    with support.service_client(server.url) as service:
        yield service.create_sampling_client(base_model=MODEL).result()


def test_the_sdk_gets_an_answer_with_transformers_logprobs(client, tokenizer, prompt):
    params = {"temperature": 0, "max_tokens": 24, "stop": None}
    result = sdk_sample(
        client, prompt, 2, params, include_prompt_logprobs=True
    ).result()
    first, second = result.sequences
    assert first.tokens == second.tokens
    assert "Paris" in tokenizer.decode(first.tokens)
    assert (first.tokens[-1], first.stop_reason) == (tokenizer.eos_token_id, "stop")
    oracle = Oracle(MODEL)
    support.assert_sample_logprobs(oracle, prompt, first.tokens, first.logprobs)
    support.assert_prompt_logprobs(oracle, prompt, result.prompt_logprobs)


def test_a_stop_string_may_be_a_special_token(server, tokenizer, prompt):
    params = {"temperature": 0, "max_tokens": 24, "stop_strings": ["<|im_end|>"]}
    [found] = server.ok("/sample", payload(prompt, params=params))["sequences"]
    assert tokenizer.decode(found["tokens"]).endswith(".<|im_end|>")
    assert found["stop_reason"] == "stop"


@pytest.mark.parametrize("seed", [-1, 2**32 - 1, 2**64 - 1])
def test_any_seed_passes_a_strict_server(server, seed):
    params = {"seed": seed, "max_tokens": 4, "temperature": 2}  # Never alike by chance.
    body = payload(num_samples=3, params=params)
    assert len(set(tokens_of(server.ok("/sample", body)))) == 3


def test_the_sdk_sits_out_a_round_and_keeps_its_heartbeat(server, client, caplog):
    log = server.log
    future = sdk_sample(client, params={"max_tokens": 80})
    wait_for_requests(server, busy=True)
    with server.mining():
        refused = server.post("/sample", payload())
        wait_until(lambda: '/asample HTTP/1.1" 429' in server.log[len(log) :])
        assert not future.future().done()
    assert (refused.status_code, refused.json()["error"]) == (
        503,
        "poc_generation_active",
    )
    assert len(future.result(300).sequences[0].tokens) == 80
    wait_until(lambda: '/session_heartbeat HTTP/1.1" 200' in server.log[len(log) :])
    assert not [r.message for r in caplog.records if r.levelno >= logging.WARNING]


OLD_CLIENT = """
import json, sys, tinker
url, key, model, prompt = *sys.argv[1:4], json.loads(sys.argv[4])
service = tinker.ServiceClient(base_url=url, api_key=key)
client = service.create_sampling_client(base_model=model)
params = tinker.SamplingParams(max_tokens=7, temperature=0)
result = client.sample(tinker.ModelInput.from_ints(prompt), 1, params).result(120)
text = client.get_tokenizer().decode(result.sequences[0].tokens)
print(json.dumps([tinker.__version__, client.get_base_model(), text]))
"""


@pytest.mark.parametrize("version", ["0.16.1", "0.33.1"])
def test_the_sdks_that_skyrl_pins_get_the_tokenizer(server, prompt, version, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, f"tinker=={version}"], check=True)
    arguments = [server.url, support.KEY, MODEL, json.dumps(prompt)]
    printed = subprocess.check_output(
        [sys.executable, "-c", OLD_CLIENT, *arguments],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        timeout=300,
    )
    found = json.loads(printed.splitlines()[-1])
    assert found == [version, MODEL, "The capital of France is Paris."]
