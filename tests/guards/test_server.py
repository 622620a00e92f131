"""Poisonous requests beside healthy ones, on both model runners."""

import json
import re

import pytest

from tests.guards import poison
from tests.guards.company import Company
from tests.support.oracle import Oracle

FAILING = poison.REFUSED | poison.DEAD_ENDS
# What stock gives some children, asked for by their own seeds.
CHILDREN = {
    f"seed_{seed}": poison.completion(seed=seed) for seed in (2**63 - 1, -2, 0)
} | {"seed_neg2_n3_again": poison.RUNNING["seed_neg2_n3"]}


@pytest.fixture(scope="module", params=["served", "served_on_gpu_runner"])
def replies(request):
    server = request.getfixturevalue(request.param)
    with Company(server, num_tokens=6) as company:
        return {
            name: company.post(case.route, case.body)
            for name, case in (FAILING | poison.RUNNING | CHILDREN).items()
        }


def tokens(reply):
    assert reply.status_code == 200, reply.text
    return [choice["token_ids"] for choice in reply.json()["choices"]]


@pytest.mark.parametrize("name", FAILING)
def test_poison_fails_alone_and_is_told_why(replies, name):
    assert replies[name].status_code == 400
    assert re.search(FAILING[name].blames, replies[name].json()["error"]["message"])


def test_the_last_seed_keeps_its_output_and_its_sibling_has_another(replies):
    first, second = tokens(replies["seed_int64_max_n2"])
    assert [first] == tokens(replies[f"seed_{2**63 - 1}"])
    assert first != second


def test_the_child_whose_seed_would_be_minus_one_is_seeded(replies):
    first, second, third = children = tokens(replies["seed_neg2_n3"])
    assert children == tokens(replies["seed_neg2_n3_again"])
    assert [first, third] == tokens(replies["seed_-2"]) + tokens(replies["seed_0"])
    assert second not in (first, third)


def test_a_tiny_temperature_is_greedy(replies, tiny_model):
    reply = replies["temperature_1e-40_n2"]
    prompt = reply.json()["choices"][0]["prompt_token_ids"]
    assert tokens(reply) == [Oracle(tiny_model("qwen3")).greedy(prompt, 3)] * 2


def test_extremes_that_stock_serves_still_run(replies):
    assert tokens(replies["top_k_2p63"])[0]
    assert len(tokens(replies["prompt_overrun"])[0]) == 2
    assert tokens(replies["one_token_left"]) == [[poison.B] * 3]
    assert tokens(replies["choice_ends_before_min_tokens"]) == [[poison.A, poison.EOS]]


def test_a_stream_ends_with_the_400_at_its_dead_end(served):
    case = poison.completion(
        allowed_token_ids=[poison.A], bad_words=["aa"], stream=True
    )
    *events, error, done = served.post(case.route, case.body).text.split("data: ")[1:]
    sent = [json.loads(event)["choices"][0]["token_ids"] for event in events]
    assert sent in ([], [[poison.A]])  # The error may overtake the token.
    assert json.loads(error)["error"]["code"] == 400
    assert done.strip() == "[DONE]"
