import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support import oracle
from tests.support.data import PRIMITIVES
from vllm.poc import seeds
from vllm.poc.gpu_random import mix, normal, pick

WORDS = st.integers(0, 2**32 - 1)


def test_seed_matches_the_network():
    assert {text: seeds.seed(text) for text in PRIMITIVES["seed"]} == PRIMITIVES["seed"]


@pytest.mark.parametrize("case", PRIMITIVES["mix"])
def test_mix_matches_the_network(case):
    assert (
        mix(torch.tensor(case["keys"]), torch.tensor(case["seed"])).tolist()
        == case["values"]
    )


@pytest.mark.parametrize("case", PRIMITIVES["normal"])
def test_normal_matches_the_network(case):
    values = normal(torch.tensor(case["seed"]), case["n"])
    assert values.tolist() == pytest.approx(case["values"], abs=1e-6)


@pytest.mark.parametrize("case", PRIMITIVES["pick"])
def test_pick_matches_the_network_in_order(case):
    seed = seeds.pick_seed(
        case["block_hash"], case["public_key"], case["nonce"], case["k_dim"]
    )
    assert (
        pick(torch.tensor(seed), case["hidden_size"], case["k_dim"]).tolist()
        == case["indices"]
    )


@given(st.lists(WORDS, min_size=1, max_size=8), WORDS)
def test_mix_agrees_with_unsigned_arithmetic(keys, seed):
    assert (
        mix(torch.tensor(keys), torch.tensor(seed)).tolist()
        == oracle.mix(keys, seed).tolist()
    )


def test_normal_is_standard_normal_and_independent_across_seeds():
    first, second = normal(torch.tensor([1, 2]), 200_000).double().numpy()
    error = 4 / np.sqrt(len(first))
    assert abs(first.mean()) < error
    assert abs(first.var() - 1) < np.sqrt(2) * error
    assert abs(stats.skew(first)) < np.sqrt(6) * error
    assert abs(stats.kurtosis(first)) < np.sqrt(24) * error
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert abs(np.mean(first * second)) < error
    assert abs(np.mean(first[1:] * first[:-1])) < error


def test_pick_is_uniform_without_repeats():
    pick_seeds = torch.tensor(
        [seeds.pick_seed("block", "key", n, 12) for n in range(6000)]
    )
    picks = pick(pick_seeds, 96, 12)
    assert (picks.sort().values.diff() > 0).all()
    for chosen in (picks.flatten(), picks[:, -1]):
        assert stats.chisquare(chosen.bincount(minlength=96).numpy()).pvalue > 0.01
