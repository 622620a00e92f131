"""`/sample` and the client on a live engine."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support.checks import PROMPT
from tests.tinker import support
from tests.tinker.support import KEY, payload, tokens_of, wait_for_requests
from vllm.fork.bodies import MAX_BYTES
from vllm.tinker import RemoteInferenceClient, SampleError

EOS = 2
ENDLESS = {"max_tokens": 1000}


def sample(server, **fields):
    return server.ok("/sample", payload(**fields))


def target(*ids):
    return payload([5, 6], target_prompt_logprobs={"data": ids, "shape": [1, len(ids)]})


def test_one_sample_has_the_documented_shape(served):
    result = sample(served, session_id="episode 1\n", model=served.model)
    [sequence] = result.pop("sequences")
    assert result == {
        "type": "sample",
        "prompt_logprobs": None,
        "topk_prompt_logprobs": None,
    }
    assert sequence.keys() == {"tokens", "logprobs", "stop_reason"}
    assert len(sequence["tokens"]) == len(sequence["logprobs"]) == 8
    assert sequence["stop_reason"] == "length"


def test_logprobs_are_the_models_own_whatever_the_temperature(either_runner, oracle):
    params = {"temperature": 0.6, "seed": 1, "max_tokens": 3}
    result = sample(
        either_runner,
        num_samples=2,
        params=params,
        prompt_logprobs=True,
        topk_prompt_logprobs=3,
    )
    assert len(set(tokens_of(result))) == 2
    for s in result["sequences"]:
        support.assert_sample_logprobs(oracle, PROMPT, s["tokens"], s["logprobs"])
    support.assert_prompt_logprobs(oracle, PROMPT, result["prompt_logprobs"])
    support.assert_top_logprobs(oracle, PROMPT, 3, result["topk_prompt_logprobs"])


def test_a_long_prompt_is_scored_whole_though_it_is_cached(served, oracle):
    prompt = [index * 37 % 251 for index in range(600)]  # More than one step's tokens.
    sample(served, prompt=prompt)
    result = sample(served, prompt=prompt, num_samples=2, include_prompt_logprobs=True)
    support.assert_prompt_logprobs(oracle, prompt, result["prompt_logprobs"])
    assert result["topk_prompt_logprobs"] is None


def test_the_end_of_a_prompt_is_scored_with_its_start_from_the_cache(
    either_runner, oracle
):
    prompt = [index * 41 % 251 for index in range(70)]
    sample(either_runner, prompt=prompt, params={"max_tokens": 1})
    hits = either_runner.metric("vllm:prefix_cache_hits_total")
    result = sample(
        either_runner,
        prompt=prompt,
        params={"max_tokens": 1},
        prompt_logprobs=True,
        topk_prompt_logprobs=2,
        prompt_logprobs_last_n=10,
        target_prompt_logprobs={"data": [-1] * 68 + [7], "shape": [69, 1]},
    )
    support.assert_prompt_logprobs(oracle, prompt, result["prompt_logprobs"], 10)
    support.assert_top_logprobs(oracle, prompt, 2, result["topk_prompt_logprobs"], 10)
    *rest, last = result["target_prompt_logprobs"]["data"]
    assert not any(rest)
    support.assert_sample_logprobs(oracle, prompt[:-1], [7], [last])
    # The second block of 32 tokens holds scored rows, so it is computed again.
    assert either_runner.metric("vllm:prefix_cache_hits_total") - hits == 32


def test_it_reports_the_weights_that_made_each_sample(served):
    def spans():
        result = sample(served, num_samples=2, return_weight_versions=True)
        return [sequence["weight_versions"] for sequence in result["sequences"]]

    version = served.ok("/perturb", {"seed": 1, "sigma": 0.01})["weight_version"]
    try:
        assert spans() == [[{"version": version, "start": 0, "end": 8}]] * 2
    finally:
        served.ok("/reset")
    assert spans()[0][0]["version"] != version


def test_a_prompt_of_one_token_has_nothing_to_score(served):
    result = sample(served, prompt=[5], prompt_logprobs=True, topk_prompt_logprobs=2)
    assert result["prompt_logprobs"] == result["topk_prompt_logprobs"] == [None]


@pytest.mark.parametrize("narrow", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-4}])
def test_several_greedy_samples_of_several_chunks(served, oracle, narrow):
    body = payload(num_samples=3, params=narrow)
    chunks = [PROMPT[:2], [], PROMPT[2:]]
    body["prompt"]["chunks"] = [{"type": "encoded_text", "tokens": c} for c in chunks]
    expected = tuple(oracle.greedy(PROMPT, 8))
    assert tokens_of(served.ok("/sample", body)) == [expected] * 3


def test_a_seed_repeats_its_samples_differ_and_the_next_seed_shares_none(served):
    def draw(seed, num_samples=6):  # More than --max-num-seqs.
        return tokens_of(sample(served, num_samples=num_samples, params={"seed": seed}))

    for seed in (-1, 2**64 - 2):
        first = draw(seed)
        assert draw(seed) == first
        assert draw(seed, 2) == first[:2]
        assert len({*first, *draw(seed + 1)}) == 12
    assert len({*draw(None), *draw(None)}) == 12


def test_fresh_servers_give_different_unseeded_samples(served):
    params = {"max_tokens": 8, "ignore_eos": True}

    def by_completions():
        body = params | {"prompt": PROMPT, "return_token_ids": True}
        return served.ok("/v1/completions", body)["choices"][0]["token_ids"]

    def by_generate():
        body = {"token_ids": PROMPT, "sampling_params": params}
        return served.ok("/inference/v1/generate", body)["choices"][0]["token_ids"]

    def repeats(draw):
        served.rpc("seed_as_at_start")
        first = draw()
        served.rpc("seed_as_at_start")
        return draw() == first

    assert repeats(by_completions)  # As on stock.
    assert not repeats(by_generate)
    assert not repeats(lambda: tokens_of(sample(served)))


@pytest.mark.parametrize("name", ["stop", "stop_strings", "stop_tokens"])
def test_a_stop_ends_the_sample_and_stays_in_it(served, name):
    params = {"seed": 3, "max_tokens": 24}
    [whole] = tokens_of(sample(served, params=params))
    # The first tokens of the tiny vocabulary are the ASCII characters from "!" on.
    end = next(i for i in range(2, 24) if whole[i] < 94 and whole[i] not in whole[:i])
    for stop in (whole[end], chr(ord("!") + whole[end])):
        [found] = sample(served, params=params | {name: [stop]})["sequences"]
        assert tuple(found["tokens"]) == whole[: end + 1]
        assert (len(found["logprobs"]), found["stop_reason"]) == (end + 1, "stop")


def test_an_empty_stop_list_turns_eos_off(served, oracle):
    text = random.Random(0).choices(range(256), k=1000)
    likeliest = support.distributions(oracle, text).argmax(-1).tolist()
    prompt = text[: likeliest.index(EOS) + 1]
    params = {"temperature": 0, "max_tokens": 3}
    [ended] = sample(served, prompt=prompt, params=params | {"stop": None})["sequences"]
    assert (ended["tokens"], ended["stop_reason"]) == ([EOS], "stop")
    [full] = sample(served, prompt=prompt, params=params)["sequences"]
    assert (full["tokens"][0], len(full["tokens"])) == (EOS, 3)


def test_without_max_tokens_a_sample_fills_the_context(served):
    result = sample(served, prompt=[5] * 1000, params={"max_tokens": None})
    assert len(tokens_of(result)[0]) == 24


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"prompt": {"chunks": [{"type": "image", "data": "AA=="}]}}, 400, "image"),
        (payload(prompt=[5, 9999], num_samples=3), 400, "9999"),
        (payload(prompt=[5] * 1024), 400, "1024 tokens"),
        (payload(params={"temperature": 3}), 400, "temperature"),
        (payload(params={"stop": [""]}), 400, "stop"),
        (payload(params={"stop": [9999]}), 400, "stop_token_ids"),
        (payload(topk_prompt_logprobs=21, num_samples=3), 400, "prompt logprobs of 21"),
        (payload(topk_sample_logprobs=21), 400, "sample logprobs of 21"),
        (target(9999), 400, "out-of-vocab"),
        (target(*range(21)), 400, "--max-logprobs"),
        (payload(model="another"), 404, "another"),
    ],
)
def test_a_refusal_names_its_cause(served, body, status, named):
    reply = served.post("/sample", body)
    assert reply.status_code == status
    assert named in reply.json()["error"]["message"]


def test_a_body_must_be_json_of_a_bounded_size(served):
    def post(data, media_type="application/json"):
        headers = served.headers | {"Content-Type": media_type}
        reply = served.post("/sample", data=data, headers=headers)
        return reply.status_code, reply.json()["error"]["message"].partition(":")[0]

    assert post(b"{") == (400, "body")
    assert post(b"{}", "text/plain") == (400, "Content-Type")
    assert post(b" " * (MAX_BYTES + 1)) == (413, "body")


@pytest.mark.parametrize(
    "path", ["/sample", "/api/v1/asample", "/inference/v1/generate"]
)
def test_the_key_is_needed_in_either_header(served, path):
    def status(headers):
        return served.post(path, {}, headers=headers).status_code

    assert status({}) == status({"X-API-Key": "tml-wrong"}) == 401
    assert status({"X-API-Key": KEY}) == status(served.headers) == 400
    assert status({"X-API-Key": KEY, "Authorization": "Bearer a-proxy's"}) == 400


def test_an_aborted_sample_is_an_error(served):
    headers = served.headers | {"X-Request-Id": "doomed"}
    body = payload(num_samples=5, params=ENDLESS)  # Two calls, of four and of one.
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(served.post, "/sample", body, headers=headers)
        wait_for_requests(served, busy=True)
        ids = {"request_ids": ["generate-tokens-doomed-1"]}
        served.post("/inference/v1/abort_requests", ids).raise_for_status()
    assert reply.result().status_code == 503
    assert "aborted" in reply.result().json()["error"]["message"]
    wait_for_requests(served, busy=False)


def test_hanging_up_frees_the_engine(served):
    wait_for_requests(served, busy=False)
    before, log = served.metric("vllm:generation_tokens_total"), served.log
    with pytest.raises(requests.ReadTimeout):
        served.post("/sample", payload(num_samples=16, params=ENDLESS), timeout=0.5)
    sample(served)  # It would have to wait for all of those.
    assert served.metric("vllm:generation_tokens_total") - before < 8000
    wait_for_requests(served, busy=False)
    assert "Traceback" not in served.log.removeprefix(log)


def test_the_client_gets_what_the_route_gives(served, oracle):
    body = payload(
        num_samples=5,
        params={"seed": 4},
        session_id="episode",
        prompt_logprobs=True,
        topk_prompt_logprobs=2,
    )

    async def main():
        async with RemoteInferenceClient(served.url, api_key=KEY) as client:
            with pytest.raises(SampleError, match=r"another.*404"):
                await client.sample(payload(model="another"))
            return await client.sample(body)

    result = asyncio.run(main())
    assert tokens_of(result) == tokens_of(served.ok("/sample", body))
    for s in result["sequences"]:
        support.assert_sample_logprobs(oracle, PROMPT, s["tokens"], s["logprobs"])
    support.assert_prompt_logprobs(oracle, PROMPT, result["prompt_logprobs"])
    support.assert_top_logprobs(oracle, PROMPT, 2, result["topk_prompt_logprobs"])
