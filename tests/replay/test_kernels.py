"""The noise's kernels: C++ here, and Triton when test_triton.py runs this file."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay import oracle
from tests.support.data import gpu_recording
from vllm.replay import kernels
from vllm.replay.kernels import twins

KERNELS = kernels.for_device(torch.device("cpu"))
SEEDS = st.integers(-(2**63), 2**63 - 1)


def one_request(seed, temperature=1.0, prompt_len=1):
    return twins.Requests(
        torch.tensor([seed]),
        torch.tensor([temperature]),
        torch.tensor([prompt_len], dtype=torch.int32),
    )


def test_the_noise_is_what_torch_drew_on_a_gpu():
    values = gpu_recording("exponential-rtx3090.json")["values"]
    seeds, steps, tokens, expected = (
        torch.tensor([value[key] for value in values])
        for key in ("seed", "step", "token", "q")
    )
    for each in twins, KERNELS:
        found = each.exponentials(seeds, steps, tokens)
        torch.testing.assert_close(found, expected, rtol=0, atol=5e-7)


def test_the_first_draw_of_seed_0():
    zero = torch.zeros(1, dtype=torch.int64)
    assert KERNELS.exponentials(zero, zero, zero).item() == pytest.approx(0.91867727)


@settings(max_examples=10)
@given(SEEDS, st.integers(0, 2**20))
def test_the_noise_is_the_oracles(seed, step):
    found = KERNELS.exponentials(*map(torch.tensor, (seed, step, range(1100))))
    np.testing.assert_allclose(found, oracle.exponentials(seed, step, 1100), rtol=1e-6)


@settings(max_examples=25)
@given(
    st.lists(SEEDS, min_size=3, max_size=3),
    st.sampled_from([1, 7, 256, 1024, 2051]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([0.1, 2.0, 20.0]),
    st.sampled_from([0.0, 0.5, 0.999]),
)
def test_draws_the_twins_tokens(seeds, vocab_size, dtype, spread, masked):
    generator = torch.Generator().manual_seed(seeds[0])
    padded = spread * torch.randn(5, vocab_size + 3, generator=generator)
    padded[:, 1:][torch.rand(5, vocab_size + 2, generator=generator) < masked] = -np.inf
    logits = padded.to(dtype)[:, :vocab_size]
    lengths = torch.tensor([3, 1, 70_000], dtype=torch.int32)
    requests = twins.Requests(torch.tensor(seeds), torch.tensor([0.7, 0, 1]), lengths)
    rows = torch.tensor([2, 2, 1, 0, 0]), torch.tensor([69_999, 90_000, 4, 2, 3])
    expected = twins.draw(logits, *rows, requests)
    assert KERNELS.draw(logits, *rows, requests).tolist() == expected.tolist()


def test_the_largest_noise_lifts_a_token_from_far_below():
    """The kernels skip tokens that cannot win, and this one only just can."""
    seed, token = 12721, 451
    exponentials = oracle.exponentials(seed, 0, 1024)
    assert exponentials[token] == 2**-24
    noise, row = -np.log(exponentials), torch.zeros(1, dtype=torch.int64)
    for lead, winner in (0.01, token), (-0.01, 0):
        logits = torch.full((1, 1024), -50.0)
        logits[0, 0], logits[0, token] = 0, noise[0] - noise[token] + lead
        assert KERNELS.draw(logits, row, row, one_request(seed)).item() == winner


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_broken_row_still_gives_a_token_of_the_vocabulary(value):
    row = torch.zeros(1, dtype=torch.int64)
    token = KERNELS.draw(torch.full((1, 1030), value), row, row, one_request(1))
    assert 0 <= token.item() < 1030


def test_drafts_stand_up_to_the_first_wrong_guess():
    drawn = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 9])
    inputs = torch.tensor([0, 1, 2, 0, 9, 5, 6, 7, -1], dtype=torch.int32)
    first_rows = torch.tensor([0, 3, 6, 7, 9], dtype=torch.int32)
    sampled, counts = KERNELS.accept(drawn, inputs, first_rows, 3)
    kept = [row[:count].tolist() for row, count in zip(sampled, counts, strict=True)]
    assert kept == [[1, 2, 3], [4], [7], [8]]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.integers(0, 99))
def test_accepts_the_twins_drafts(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    drawn, inputs = torch.randint(2, (2, sum(lengths)), generator=generator)
    arguments = drawn, inputs.int(), torch.tensor([0, *lengths]).cumsum(0).int(), 3
    torch.testing.assert_close(KERNELS.accept(*arguments), twins.accept(*arguments))
