"""Members on the shared servers, which have three slots and four sequences."""

from contextlib import ExitStack

import pytest
import requests

from tests.perturb import low_rank
from tests.perturb.client import PROMPT, put
from tests.perturb.members import assert_match_merged, name_of, sample
from tests.support.receiver import wait_until

A = {"seed": 7, "sigma": 0.004, "rank": 1}
B = {"seed": 2**64 - 1, "sigma": 0.002, "rank": 1}
FORM = "MODEL@seed=7,sigma=0.001"


def test_members_and_the_base_give_their_merged_weights_logprobs(each_runner, tmp_path):
    terms = [A, A | {"negate": True}, None, B, A | {"seed": 0}]
    assert_match_merged(each_runner, terms, PROMPT[:12], 3, tmp_path)


def test_more_members_than_slots_wait_their_turn(server, tmp_path):
    terms = [A | {"seed": seed} for seed in range(8)]
    assert_match_merged(server, terms, PROMPT[:20], 12, tmp_path)
    metrics = server.get("/metrics").text
    assert "seed=" not in metrics
    assert "lora_requests_info" not in metrics
    assert [card["id"] for card in server.get("/v1/models").json()["data"]] == [
        server.model
    ]


def test_a_member_that_waits_for_a_place_is_not_overtaken(server):
    """Upstream would let later requests for the running members keep their places."""

    def arrive(seed, max_tokens):
        name = name_of(server, A | {"seed": seed})
        body = server.completion(PROMPT[:4], max_tokens, model=name, stream=True)
        reply = requests.post(
            f"{server.url}/v1/completions",
            json=body,
            headers=server.headers,
            stream=True,
        )
        assert reply.ok
        return reply

    def await_requests(running, waiting):
        wait_until(
            lambda: (
                server.metric("vllm:num_requests_running") == running
                and server.metric("vllm:num_requests_waiting") == waiting
            )
        )

    with ExitStack() as stack:
        holders = [stack.enter_context(arrive(seed, 1000)) for seed in range(3)]
        await_requests(3, 0)
        first = stack.enter_context(arrive(99, 1))
        await_requests(3, 1)
        second = stack.enter_context(arrive(0, 1))  # A fourth sequence would fit.
        await_requests(3, 2)
        holders[1].close()
        assert first.text.endswith("[DONE]\n\n")
        assert second.text.endswith("[DONE]\n\n")


def test_plain_base_names_the_base(server):
    body = server.completion(PROMPT, 8, model="base")
    [choice] = server.ok("/v1/completions", body)["choices"]
    assert choice["token_ids"] == server.greedy(PROMPT, 8)


def test_the_prefix_cache_keeps_members_apart(server, tmp_path):
    def hits():
        return server.metric("vllm:prefix_cache_hits_total")

    prompt = PROMPT[::-1]
    before = hits()
    answers = [sample(server, term, prompt, 4) for term in (None, A, B)]
    assert hits() == before
    ids, logprobs = sample(server, A, prompt, 4)
    assert hits() > before
    expected = low_rank.logprobs(server.model, [A], ids, tmp_path / "merged")[-4:]
    assert ids == answers[1][0]
    assert (logprobs - expected).abs().max() < 1e-4


def test_a_member_is_the_served_list_plus_its_own_term(server):
    put(server, [B])
    ids, logprobs = sample(server, A, PROMPT, 8)
    report = put(server, [B, A])
    assert (report["tensors_touched"], report["tensors_skipped"]) == (28, 19)
    merged_ids, merged = sample(server, None, PROMPT, 8)
    assert ids == merged_ids
    assert (logprobs - merged).abs().max() < 1e-4


def test_chat_takes_a_member_however_it_is_spelt(server):
    def chat(model):
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
        body |= {"max_tokens": 8, "temperature": 0, "logprobs": True}
        reply = server.ok("/v1/chat/completions", body)
        assert reply["model"] == model
        return [
            entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]
        ]

    expected = chat(name_of(server, A | {"negate": True}))
    assert chat("base@sigma=4e-3, negate=True, rank=1, seed=7") == expected
    assert chat(name_of(server, A)) != expected
    assert chat("base@seed=7,sigma=0") == chat(server.model) != expected


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_malformed_name_is_shown_the_form(server, path):
    body = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    reply = server.post(
        path, body | {"model": f"{server.model}@seed=7", "stream": True}
    )
    assert reply.status_code == 400
    assert FORM in reply.json()["error"]["message"]
    other = server.post(path, body | {"model": "other@seed=7,sigma=0.001"})
    assert other.status_code == 404


def test_poc_and_replay_never_run_on_a_member(server):
    member = name_of(server, A)
    body = server.body(nonces=[1], wait=True)
    body["params"]["model"] = member
    assert server.post("/api/v1/pow/generate", body).status_code == 409

    tokens = {"tokens": [{"token": "5", "top_tokens": []}]}
    body = {"messages": [{"role": "user", "content": "Hi"}], "enforced_tokens": tokens}
    assert server.post("/v1/chat/completions", body | {"model": server.model}).ok
    reply = server.post("/v1/chat/completions", body | {"model": member})
    assert reply.status_code == 400
    assert "names a member" in reply.text


def test_a_nonce_after_a_members_step_is_the_checkpoints(each_runner):
    alone = each_runner.generate([1], seq_len=4)
    sample(each_runner, A | {"sigma": 0.05}, PROMPT[:6], 1)
    assert each_runner.generate([1], seq_len=4) == alone
