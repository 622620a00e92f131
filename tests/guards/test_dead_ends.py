"""The scheduler's check, against the masks of the real CPU sampler."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm.guards import dead_ends
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.cpu import logits_processors

VOCAB_SIZE = 4
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(get_vocab_size=lambda: VOCAB_SIZE),
    reasoning_config=SimpleNamespace(reasoning_end_token_ids=[3]),
)
ids = st.integers(0, VOCAB_SIZE - 1)


def next_logits(params, output):
    tokens = torch.tensor([[1, *output]], dtype=torch.int32)
    state = SimpleNamespace(
        device="cpu",
        max_num_reqs=1,
        all_token_ids=tokens,
        prompt_len_np=np.array([1]),
        total_len=[tokens.numel()],
    )
    zero, position = torch.tensor([0]), torch.tensor([len(output)])
    context = logits_processors.LogitsContext(
        zero, zero, zero.numpy(), zero, tokens[0, -1:], position, None
    )
    logits = torch.zeros(1, VOCAB_SIZE)
    for kind in (logits_processors.CPULogitBiasState, logits_processors.CPUBadWords):
        processor = kind(None, state)
        processor.add_request(0, params)
        logits = processor.apply(logits, context)
    return logits[0]


def check(params, output, num_new=1):
    request = Request("id", [1], params, None)
    request.append_output_token_ids(output)
    error = dead_ends.fail_if_reached(request, output[-num_new:], CONFIG)
    assert (error is not None) == (request.status == RequestStatus.FINISHED_ERROR)
    return error


@given(
    allowed=st.lists(ids, min_size=1, max_size=3),
    words=st.lists(st.lists(ids, min_size=1, max_size=3), max_size=6),
    bias=st.dictionaries(ids, st.sampled_from([-np.inf, -100.0]), max_size=2),
    stops=st.lists(ids, max_size=2),
    min_tokens=st.integers(0, 3),
    output=st.lists(ids, max_size=3),
)
def test_a_request_fails_exactly_when_its_row_is_empty(
    allowed, words, bias, stops, min_tokens, output
):
    params = SamplingParams(
        allowed_token_ids=allowed,
        _bad_words_token_ids=words,
        logit_bias=bias,
        stop_token_ids=stops,
        min_tokens=min_tokens,
    )
    logits = next_logits(params, output)
    failed = check(params, [*output, int(logits.argmax())]) is not None
    assert failed == bool(logits.isneginf().all())


def test_each_of_several_accepted_drafts_is_checked():
    params = SamplingParams(allowed_token_ids=[1], _bad_words_token_ids=[[1, 1]])
    assert check(params, [1, 0, 1], num_new=3).code == "validation_error"


def test_forced_tokens_are_not_dead_ends():
    stuck = {"allowed_token_ids": [1], "_bad_words_token_ids": [[1, 1]]}
    assert check(SamplingParams(**stuck), [1, 3])
    assert not check(SamplingParams(**stuck, trace_decode_token_ids=[1, 3]), [1, 3])
    assert not check(SamplingParams(**stuck, thinking_token_budget=1), [1, 3])
    assert not check(SamplingParams(allowed_token_ids=[1]), [3])  # By a plugin.
