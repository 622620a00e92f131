"""The real input processor, with no engine behind it."""

import copy

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.guards.poison import STOP_IDS, A
from vllm._custom_ops import apply_repetition_penalties_torch
from vllm.config.features import Features
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.guards import admission, limits, wire
from vllm.inputs import embeds_input, tokens_input
from vllm.poc.service.workloads import Workload
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.replay import ChatPlan, ReplayPlan
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder


@pytest.fixture(scope="module")
def processor(wide_model):
    args = EngineArgs(
        wide_model,
        max_model_len=64,
        max_logprobs=5000,
        enforce_eager=True,
        enable_trace_replay=True,
    )
    return InputProcessor(args.create_engine_config())


@pytest.fixture
def strict(processor, monkeypatch):
    monkeypatch.setattr(processor.vllm_config, "features", Features(strict_seeds=True))
    return processor


def admit(processor, params, prompt=None, **options):
    prompt = prompt or tokens_input([5, 6, 7])
    return processor.process_inputs("id", prompt, params, ("generate",), **options)


@pytest.mark.parametrize(
    ("field", "last_good", "first_bad", "others"),
    [
        ("seed", 2**63 - 1, 2**63, {}),
        ("seed", -(2**63), -(2**63) - 1, {}),
        ("top_k", 2**64 - 1, 2**64, {}),
        ("max_tokens", 2**31 - 65, 2**31 - 64, {}),
        ("max_tokens", 4, 4.0, {}),
        ("logprobs", 2048, 2049, {}),
        ("prompt_logprobs", 2048, 2049, {}),
        ("repetition_penalty", 1e30, 1.1e30, {}),
        ("repetition_penalty", 1e-30, 0.9e-30, {}),
        ("logit_bias", {1: 1e34}, {1: 1.1e34}, {}),
        ("logit_bias", {1: 1e4}, {1: 1e5}, {"repetition_penalty": 2e-30}),
        ("logit_bias", {1: -np.inf}, {1: np.nan}, {}),
        ("logit_bias", *(dict.fromkeys(range(n), 1.0) for n in (1024, 1025)), {}),
        ("allowed_token_ids", list(range(1024)), list(range(1025)), {}),
        ("allowed_token_ids", [3, 4], [2, 3], {"min_tokens": 1}),
        ("stop_token_ids", STOP_IDS[1:], STOP_IDS, {}),
        ("extra_args", {"a": 1}, {"a": object()}, {}),
    ],
)
def test_each_limit_is_where_it_is_said_to_be(
    processor, field, last_good, first_bad, others
):
    admit(processor, SamplingParams(**{field: last_good}, **others))
    with pytest.raises(VLLMValidationError, match=field) as caught:
        admit(processor, SamplingParams(**{field: first_bad}, **others))
    assert caught.value.parameter == field


def test_under_the_profile_min_tokens_masks_1024_stop_ids(processor, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    ids = list(range(100, 1123))  # The model has two end-of-sequence ids besides.
    admit(processor, SamplingParams(stop_token_ids=ids[1:], min_tokens=1))
    with pytest.raises(GracefulHTTPError, match="1024 when min_tokens is set"):
        admit(processor, SamplingParams(stop_token_ids=ids, min_tokens=1))


@given(st.integers(0, 99), st.floats(30, 35), st.sampled_from([1, -1]))
def test_a_safe_penalty_gives_the_logprobs_of_the_one_it_replaces(seed, power, sign):
    """Up to where float32 holds the result, and so where upstream has an answer."""
    rng = torch.Generator().manual_seed(seed)
    logits = 5 * torch.randn(8, 12, generator=rng)
    seen = torch.rand(8, 12, generator=rng) < torch.linspace(0, 1, 8)[:, None]

    def logprobs(penalty):
        changed = logits.clone()
        apply_repetition_penalties_torch(changed, seen, seen, torch.full((8,), penalty))
        return (changed / 0.7).log_softmax(-1).clamp(min=-9999)

    penalty = 10 ** (sign * power)
    assert torch.equal(logprobs(limits.safe_penalty(penalty)), logprobs(penalty))


def test_the_limits_are_those_of_both_runners():
    from vllm.v1.worker.cpu import logits_processors
    from vllm.v1.worker.gpu.sample import logit_bias

    for worker in (logits_processors, logit_bias):
        assert worker.MAX_NUM_ALLOWED_TOKEN_IDS == limits.MAX_ALLOWED_TOKEN_IDS
        assert worker.MAX_NUM_LOGIT_BIAS_TOKENS == limits.MAX_LOGIT_BIASES
        assert worker.MAX_NUM_STOP_TOKEN_IDS == limits.MAX_MASKED_STOP_IDS


def test_bad_words_must_be_in_the_models_vocabulary(processor):
    with pytest.raises(ValueError, match="bad_words must tokenise to ids below 2048"):
        admit(processor, SamplingParams(_bad_words_token_ids=[[1, 2048]]))


def test_fields_beside_the_sampling_ones_are_named_too(processor):
    with pytest.raises(ValueError, match="priority is invalid"):
        admit(processor, SamplingParams(), priority="high")


def test_embeddings_must_be_finite(processor):
    embeds = torch.zeros(3, 128)
    admit(processor, SamplingParams(), embeds_input(embeds))
    embeds[1, 5] = torch.nan
    with pytest.raises(ValueError, match="prompt_embeds must be finite"):
        admit(processor, SamplingParams(), embeds_input(embeds))


@pytest.mark.parametrize(
    ("given", "used"), [(0, 0), (1e-40, 0), (9e-6, 0), (1e-5, 0.01), (0.5, 0.5)]
)
def test_a_temperature_below_1e_5_is_greedy(processor, given, used):
    params = admit(processor, SamplingParams(temperature=given, n=2)).sampling_params
    assert params.temperature == used
    assert (params.sampling_type == SamplingType.GREEDY) == (used == 0)


def test_top_p_does_not_round_to_zero(processor):
    assert np.float32(admit(processor, SamplingParams(top_p=1e-300)).params.top_p) > 0


@pytest.mark.parametrize("seed", [-1, -2, 2**32])
def test_strict_seeds_are_32_bits(strict, seed):
    for valid in (None, 0, 2**32 - 1):
        assert admit(strict, SamplingParams(seed=valid)).params.seed == valid
    with pytest.raises(ValueError, match="seed must be from 0 to 4294967295"):
        admit(strict, SamplingParams(seed=seed))


def test_minus_one_is_otherwise_unseeded(processor):
    assert admit(processor, SamplingParams(seed=-1)).params.seed is None


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": -1},
        {"seed": 2**64, "top_k": 2**64, "stop": ["\ud83d"]},
        {"repetition_penalty": 1e39, "logit_bias": {1: np.inf}},
        {"allowed_token_ids": [A] * 1025},
        {"allowed_token_ids": [A], "logit_bias": {A: -np.inf}},
        {"stop_token_ids": STOP_IDS, "min_tokens": 1},
        {"allowed_token_ids": [2], "min_tokens": 1},
        {"_bad_words_token_ids": [[2048]]},
    ],
)
@pytest.mark.parametrize("is_replay", [False, True])
def test_a_trace_is_never_refused_for_a_field_that_it_overrides(
    strict, fields, is_replay
):
    params = SamplingParams(trace_decode_token_ids=[9] * 61, **fields)
    before = copy.deepcopy(params)
    plan = ChatPlan(replay=ReplayPlan() if is_replay else None)
    request = admit(strict, params, plan.on(tokens_input([5, 6, 7])))
    assert request.params.trace_decode_token_ids == [9] * 61
    assert not list(limits.violations(request.params, strict.vllm_config))
    assert params == before


def test_the_core_settles_nonces_too(strict):
    nonce = Workload("block", "key", 24, 12).request("nonce", 0)
    before = copy.deepcopy(nonce)
    admission.settle(nonce, strict.vllm_config)
    assert nonce == before
    nonce.sampling_params.seed = 2**63
    with pytest.raises(VLLMValidationError, match="seed"):
        admission.settle(nonce, strict.vllm_config)


def refusal_of(frames):
    refused, decoder = [], MsgpackDecoder(EngineCoreRequest)
    assert wire.decode(decoder, frames, lambda *given: refused.extend(given)) is None
    return refused


@pytest.mark.parametrize(
    ("field", "value"), [("max_tokens", "many"), ("stop_token_ids", list(range(129)))]
)
def test_an_undecodable_request_is_traced_to_its_client(processor, field, value):
    request = admit(processor, SamplingParams())
    request = msgspec.structs.replace(request, prompt_token_ids=None, client_index=3)
    setattr(request.sampling_params, field, value)
    sender, error = refusal_of(MsgpackEncoder().encode(request))
    assert (sender.request_id, sender.client_index, error.parameter) == ("id", 3, field)


def test_garbage_from_a_client_raises_nothing():
    sender, error = refusal_of([b"\xc1"])
    assert (sender.request_id, sender.client_index) == ("", 0)
    assert "MessagePack data is malformed" in str(error)
