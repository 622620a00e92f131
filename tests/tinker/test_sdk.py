"""The real SDK, and its routes, on a live engine."""

import logging
import pickle

import pytest
import tinker
import torch
from tinker import types

from tests.perturb import low_rank
from tests.support.checks import PROMPT
from tests.tinker import support
from tests.tinker.support import payload, sdk_sample, tokens_of, wait_for_requests

ENDLESS = {"max_tokens": 1000}


@pytest.fixture
def service(served):
    with support.service_client(served.url) as service:
        yield service


@pytest.fixture
def client(served, service):
    return service.create_sampling_client(base_model=served.model).result()


def test_it_samples_and_scores_without_a_warning(served, oracle, caplog):
    log = served.log
    with support.service_client(served.url) as service:
        client = service.create_sampling_client(base_model=served.model).result()
        options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3}
        result = sdk_sample(client, PROMPT, 5, {"seed": 9}, **options).result()
        scores = client.compute_logprobs(types.ModelInput.from_ints(PROMPT)).result()

    same = served.ok("/sample", payload(num_samples=5, params={"seed": 9}))
    assert [tuple(s.tokens) for s in result.sequences] == tokens_of(same)
    assert len({s.sequence_id for s in result.sequences}) == 5
    for s in result.sequences:
        support.assert_sample_logprobs(oracle, PROMPT, s.tokens, s.logprobs)
        assert s.stop_reason == "length"
    support.assert_prompt_logprobs(oracle, PROMPT, result.prompt_logprobs)
    support.assert_prompt_logprobs(oracle, PROMPT, scores)
    support.assert_top_logprobs(oracle, PROMPT, 3, result.topk_prompt_logprobs)
    assert not [r.message for r in caplog.records if r.levelno >= logging.WARNING]
    calls = [line for line in served.log[len(log) :].splitlines() if "/api/v1/" in line]
    assert any("/api/v1/telemetry" in line for line in calls)
    assert all(line.endswith("200 OK") for line in calls)


def test_it_gets_the_likeliest_tokens_at_each_sampled_place(client, oracle):
    result = sdk_sample(client, PROMPT, 2, {"seed": 1}, topk_sample_logprobs=3).result()
    for s in result.sequences:
        whole, rows = [*PROMPT, *s.tokens], [None] * len(PROMPT) + s.topk_logprobs
        support.assert_top_logprobs(oracle, whole, 3, rows, last_n=8)
        support.assert_sample_logprobs(oracle, PROMPT, s.tokens, s.logprobs)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_it_scores_chosen_tokens_and_the_end_of_a_prompt(client, oracle, is_sparse):
    prompt = list(range(20, 40))
    ids = torch.full((19, 3), -1)
    ids[7], ids[18, 2] = torch.tensor([0, -1, 9]), 200
    matrix = types.TensorData.from_torch_sparse(ids, -1) if is_sparse else None
    result = sdk_sample(
        client,
        prompt,
        include_prompt_logprobs=True,
        prompt_logprobs_last_n=4,
        target_prompt_logprobs=matrix or types.TensorData.from_torch(ids),
    ).result()
    found = result.target_prompt_logprobs
    assert (found.sparse_crow_indices is not None) == is_sparse
    expected = support.distributions(oracle, prompt)[:-1].gather(1, ids.clamp(min=0))
    assert torch.allclose(found.to_torch(), expected * (ids >= 0), 0, support.TOLERANCE)
    support.assert_prompt_logprobs(oracle, prompt, result.prompt_logprobs, last_n=4)


def test_a_sampler_names_its_base_model(served, client):
    rest = tinker.RestClient(base_url=served.url, api_key=support.KEY)
    sampler = rest.get_sampler(client._sampling_session_id).result(60)
    assert (sampler.base_model, sampler.model_path) == (str(served.model), None)
    assert served.get("/api/v1/samplers/unknown").status_code == 410


def test_many_samples_at_once_from_a_client_and_its_pickled_copy(client, oracle):
    clients = [client, pickle.loads(pickle.dumps(client))]
    prompts = [[*PROMPT, index] for index in range(12)]
    params = {"temperature": 0, "max_tokens": 3}
    futures = [sdk_sample(clients[p[-1] % 2], p, 1, params) for p in prompts]
    found = [future.result().sequences[0].tokens for future in futures]
    assert found == [oracle.greedy(prompt, 3) for prompt in prompts]


def test_an_engines_refusal_is_the_users_error(client):
    with pytest.raises(tinker.RequestFailedError, match="9999") as caught:
        sdk_sample(client, [5, 9999]).result(60)
    assert caught.value.category == types.RequestErrorCategory.User


def test_an_aborted_sample_is_the_servers_error(served, client):
    future = sdk_sample(client, num_samples=4, params=ENDLESS)
    wait_for_requests(served, busy=True)
    try:
        served.ok("/pause?mode=abort&clear_cache=false")
        with pytest.raises(tinker.RequestFailedError, match="aborted") as caught:
            future.result(60)
    finally:
        served.ok("/resume")
    assert caught.value.category == types.RequestErrorCategory.Server


@pytest.mark.parametrize("how", ["cancel", "finish"])
def test_giving_up_frees_the_engine(served, service, client, how):
    wait_for_requests(served, busy=False)
    before = served.metric("vllm:generation_tokens_total")
    future = sdk_sample(client, num_samples=16, params=ENDLESS)
    wait_for_requests(served, busy=True)
    if how == "cancel":
        future.future().cancel()
    else:
        # What `close()` sends. It can hang in the SDK while a sample is in flight.
        served.ok(f"/api/v1/sessions/{service.holder.get_session_id()}/finish")
        with pytest.raises(tinker.RequestFailedError, match="cancelled"):
            future.result(60)
    wait_for_requests(served, busy=False)
    assert served.metric("vllm:generation_tokens_total") - before < 8000


def test_what_is_not_supported_is_named(served, service, client):
    image = types.ImageChunk(data=b"png", format="png", expected_tokens=1)
    with pytest.raises(tinker.BadRequestError, match=r"not supported.*image"):
        client.compute_logprobs(types.ModelInput(chunks=[image])).result(60)
    with pytest.raises(tinker.BadRequestError, match="prompt_alt_tokens_k"):
        sdk_sample(client, prompt_alt_tokens_k=2).result(60)
    with pytest.raises(tinker.BadRequestError, match=r"training.*not supported"):
        service.create_lora_training_client(base_model=served.model).result(60)
    with pytest.raises(tinker.BadRequestError, match="not supported: model_path"):
        service.create_sampling_client(model_path="tinker://run/weights").result(60)
    with pytest.raises(tinker.NotFoundError, match="another"):
        service.create_sampling_client(base_model="another").result(60)


def test_a_wrong_key_is_refused(served):
    with (
        pytest.raises(tinker.AuthenticationError),
        support.service_client(served.url, "tml-wrong") as service,
    ):
        service.create_sampling_client(base_model=served.model).result(60)


def test_it_lists_the_model(served):
    rest = tinker.RestClient(base_url=served.url, api_key=support.KEY)
    [model] = rest.get_server_capabilities().result().supported_models
    assert (model.model_name, model.max_context_length) == (served.model, 1024)
    assert served.get("/api/v1/healthz").json() == {"status": "ok"}


def test_a_retry_finds_the_first_tries_sample(served):
    session = {"session_id": served.ok("/api/v1/create_session", {})["session_id"]}
    created = session | {"sampling_session_seq_id": 0, "base_model": served.model}
    name = served.ok("/api/v1/create_sampling_session", created)["sampling_session_id"]

    def submit(seq_id, **fields):
        body = payload(sampling_session_id=name, seq_id=seq_id, **fields)
        return served.post("/api/v1/asample", body)

    def draw(seq_id):
        future = {"request_id": submit(seq_id).json()["request_id"]}
        return tokens_of(served.ok("/api/v1/retrieve_future", future))

    assert draw(0) == draw(0) != draw(1)  # Without a seed, so never by chance.
    assert "seq_id" in submit(0, num_samples=2).json()["error"]["message"]

    served.ok("/api/v1/session_heartbeat", session)
    served.ok(f"/api/v1/sessions/{session['session_id']}/finish")
    assert submit(2).status_code == 410
    assert served.post("/api/v1/session_heartbeat", session).status_code == 410


def test_a_member_of_a_population_is_a_model(served, service, tmp_path):
    term = {"seed": 7, "sigma": 0.004, "negate": True, "rank": 1}
    member = "base@seed=7,sigma=0.004,negate"
    client = service.create_sampling_client(base_model=member).result()
    [ours] = sdk_sample(client, params={"seed": 9}).result().sequences
    ids = [*PROMPT, *ours.tokens]
    expected = low_rank.logprobs(served.model, [term], ids, tmp_path / "merged")[-8:]
    assert ours.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    [same] = served.ok("/sample", payload(params={"seed": 9}, model=member))[
        "sequences"
    ]
    assert same["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    rest = tinker.RestClient(base_url=served.url, api_key=support.KEY)
    sampler = rest.get_sampler(client._sampling_session_id).result(60)
    assert sampler.base_model == served.model

    form = "MODEL@seed=7,sigma=0.001"
    with pytest.raises(tinker.BadRequestError, match=form):
        service.create_sampling_client(base_model="base@seed=7").result(60)
    reply = served.post("/sample", payload(model="base@seed=7"))
    assert (reply.status_code, form in reply.json()["error"]["message"]) == (400, True)
