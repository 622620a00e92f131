"""Run by test_routing.py, under Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sm120.stand_ins import dequantize, plain_moe, quantize, silu_and_mul
from vllm.sm120 import checks, routing, twins
from vllm.sm120.moe import run_experts


@settings(max_examples=15)
@given(st.integers(1, 700), st.integers(1, 4), st.booleans(), st.booleans())
def test_slots_are_sorted_by_expert_like_the_twins(tokens, top_k, mapped, wide):
    generator = torch.Generator().manual_seed(tokens)
    ids = torch.randint(-1, 6, (tokens, top_k), generator=generator)
    expert_map = torch.tensor([2, -1, 0, -1, 1], dtype=torch.int32) if mapped else None
    arguments = (ids if wide else ids.int(), expert_map, 3)
    assert all(map(torch.equal, routing.route(*arguments), twins.route(*arguments)))


def test_the_start_up_check_of_the_permutation_passes(samples):
    assert [ok for _, ok in checks.permutation(samples, 9)] == [True, True]


@pytest.mark.parametrize("weighted", [True, False])
def test_two_ranks_sum_to_the_plain_layer(samples, weighted):
    x = samples.activations(7, 256)
    up, down = samples.weights(4, 256, 256), samples.weights(4, 256, 128)
    weights, ids = samples.choices(7, 4, 2)
    ids[3], weights[3] = -1, torch.nan
    total = torch.zeros(7, 256)
    for rank in range(2):
        expert_map = torch.tensor([[0, 1, -1, -1], [-1, -1, 0, 1]][rank])
        mine = [type(w)(*(t[2 * rank :][:2] for t in w)) for w in (up, down)]
        out, scratch = torch.full((2, 14, 256), torch.nan).half()
        run_experts(
            *(out[:7], x, *mine, ids, weights if weighted else None, expert_map),
            lambda hidden: quantize(silu_and_mul(hidden.float())),
            scratch,
        )
        total += out[:7]

    def rounded(hidden):
        quantized = quantize(silu_and_mul(hidden.half().float())[None])
        return dequantize(*quantized, 1)[0]

    factors = weights if weighted else torch.ones_like(weights)
    plain = plain_moe(dequantize(*x, 1), up, down, factors, ids, rounded)
    name, close = checks.compare("layer", total, plain, 2**-9)
    assert close, name
