import asyncio
import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.tinker.support import payload
from vllm.tinker import mapping
from vllm.tinker.errors import AbortedError, SampleError
from vllm.tinker.results import Call, Choice
from vllm.tinker.schemas import MAX_SAMPLES, SampleRequest


def engine_params(**fields):
    bodies = mapping.generate_bodies(SampleRequest.parse(payload(**fields)))
    return [body["sampling_params"] for body in bodies]


def last_n(n):
    return payload([5, 6, 7], prompt_logprobs=True, prompt_logprobs_last_n=n)


def targets(data, **layout):
    matrix = {"data": data, "shape": [2, 2]} | layout
    return payload([5, 6, 7], target_prompt_logprobs=matrix)


def sparse(starts, columns):
    return targets([1], sparse_crow_indices=starts, sparse_col_indices=columns)


def seeds(seed):
    return {mapping.sample_seed(seed, index) for index in range(MAX_SAMPLES)}


@given(st.integers(-(2**63), 2**64 - 1), st.integers(1, 10**6))
@example(-1, 1)
@example(2**32 - 1, 1)
@example(5, 2**32)
def test_nearby_seeds_share_no_engine_seed_and_any_server_takes_them(seed, distance):
    both = seeds(seed) | seeds(seed + distance)
    assert len(both) == 2 * MAX_SAMPLES
    assert min(both) >= 0
    assert max(both) < 2**32


@given(st.lists(st.lists(st.integers(0, 2**31 - 1))).filter(any))
def test_chunks_are_joined_in_order(chunks):
    prompt = {"chunks": [{"tokens": tokens} for tokens in chunks]}
    [body] = mapping.generate_bodies(SampleRequest.parse({"prompt": prompt}))
    assert body["token_ids"] == sum(chunks, [])  # noqa: RUF017


@pytest.mark.parametrize(
    ("params", "strings", "ids", "ignore_eos"),
    [
        ({"stop": None}, [], [], False),
        ({"stop": []}, [], [], True),
        ({"stop": "end"}, ["end"], [], False),
        ({"stop": ["7", 7]}, ["7"], [7], False),
        ({"stop": None, "stop_strings": [], "stop_tokens": []}, [], [], False),
        ({"stop": [], "stop_tokens": [0]}, [], [0], True),
        (
            {"stop": [1], "stop_strings": ["a", 2], "stop_tokens": [3, "b"]},
            ["a", "b"],
            [1, 2, 3],
            False,
        ),
    ],
)
def test_every_spelling_of_a_stop_counts(params, strings, ids, ignore_eos):
    [found] = engine_params(params=params)
    assert (found["stop"], found["stop_token_ids"]) == (strings, ids)
    assert found["ignore_eos"] == ignore_eos


@given(st.integers(1, 40), st.integers(1, 16), st.booleans())
def test_grouping_samples_into_calls_keeps_their_seeds(num_samples, max_n, scored):
    body = payload(num_samples=num_samples, params={"seed": 5}, prompt_logprobs=scored)
    bodies = mapping.generate_bodies(SampleRequest.parse(body), max_n)
    calls = [body["sampling_params"] for body in bodies]
    assert [call["seed"] + i for call in calls for i in range(call["n"])] == [
        mapping.sample_seed(5, index) for index in range(num_samples)
    ]
    assert all(c["n"] <= (1 if "prompt_logprobs" in c else max_n) for c in calls)


def test_unseeded_samples_do_not_leave_their_seeds_to_the_server():
    calls = engine_params(num_samples=3) + engine_params(num_samples=3)
    assert len({call["seed"] for call in calls}) == 6


def test_nan_from_a_stock_server_is_an_error():
    scores = np.full((2, 2), np.nan, np.float32)

    async def generate(body):
        return Call([], [], scores)

    with pytest.raises(SampleError, match="gave NaN"):
        asyncio.run(mapping.sample(SampleRequest.parse(targets([1] * 4)), generate))


def test_the_prompt_is_scored_once_and_a_greedy_sample_is_computed_once():
    scored = engine_params(num_samples=3, prompt_logprobs=True)
    assert ["prompt_logprobs" in params for params in scored] == [True, False, False]
    assert len(engine_params(num_samples=3, params={"temperature": 0})) == 1


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ([], "body"),
        ({}, "prompt"),
        (payload(prompt=[]), "prompt: has no tokens"),
        (payload(prompt=[1, -1]), "prompt.chunks.0.tokens.1"),
        (payload(prompt=[1.0]), "prompt.chunks.0.tokens.0"),
        ({"prompt": {"chunks": [{"type": "image", "data": "AA"}]}}, "type 'image'"),
        ({"prompt": {"chunks": [{"tokens": [1], "data": "AA"}]}}, "supported: data"),
        (payload(num_samples=0), "num_samples"),
        (payload(num_samples=MAX_SAMPLES + 1), "num_samples"),
        (payload(params={"min_p": 0.1}), "sampling_params: not supported: min_p"),
        (payload(params={"temperature": float("nan")}), "temperature"),
        (payload(params={"top_p": 0}), "top_p"),
        (payload(params={"max_tokens": 0}), "max_tokens"),
        (payload(params={"seed": 2**64}), "seed"),
        (payload(params={"stop": [True]}), "stop: must be strings or token ids"),
        (payload(params={"stop_tokens": [[1, 2]]}), "stop_tokens"),
        (payload(prompt_alt_tokens_k=2), "not supported: prompt_alt_tokens_k"),
        (payload(prompt_logprobs_last_n=2), "last_n needs prompt_logprobs"),
        (last_n(0), "between 1 and 2"),
        (last_n(3), "between 1 and 2"),
        (targets([1], shape=[1, 1]), "has 1 rows, and needs 2"),
        (targets([1, 2, 3]), "3 ids do not fill"),
        (targets([-1] * 4), "names no token"),
        (targets([1, 2, 3, -2]), "data.3"),
        (targets([1] * 4, dtype="float32"), "dtype"),
        (targets([1], sparse_crow_indices=[0, 0, 1]), "sparse_col_indices"),
        (sparse([0, 0, 1], [2]), "a column below 2"),
        (sparse([0, 2, 1], [0]), "3 numbers that rise from 0 to 1"),
        (sparse([0, 1], [0]), "3 numbers that rise from 0 to 1"),
        (payload(model_path="tinker://a"), "not supported: model_path"),
    ],
)
def test_a_refusal_names_its_cause(body, named):
    with pytest.raises(SampleError, match=named) as caught:
        SampleRequest.parse(body)
    assert caught.value.status == 400


def test_a_feature_that_is_off_is_not_refused():
    off = payload(prompt_alt_tokens_k=0, record_stability_info=False, model_path=None)
    assert SampleRequest.parse(off) == SampleRequest.parse(payload())


@given(st.text(min_size=1, max_size=50))
def test_any_session_id_makes_a_plain_header(session_id):
    [value] = SampleRequest.parse(payload(session_id=session_id)).headers.values()
    assert all("!" <= char <= "~" for char in value)


@pytest.mark.parametrize(("reason", "status"), [("abort", 503), ("repetition", 500)])
def test_an_unfinished_sample_fails_the_request_and_cancels_the_rest(reason, status):
    started, cancelled = [], []

    async def generate(body):
        started.append(body)
        if len(started) == 3:
            return Call([Choice(reason, [], [], None)], [], None)
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(body)

    async def main():
        with pytest.raises(SampleError) as caught:
            await mapping.sample(SampleRequest.parse(payload(num_samples=3)), generate)
        assert (caught.value.status, len(cancelled)) == (status, 2)

    asyncio.run(main())


@pytest.mark.parametrize("error", [SampleError(400, "why"), AbortedError()])
def test_an_error_crosses_processes(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))
