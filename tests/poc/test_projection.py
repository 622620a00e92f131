import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support import oracle
from tests.support.data import PRIMITIVES, gpu_recording
from vllm.poc import artifacts, seeds
from vllm.poc.gpu_random import pick
from vllm.poc.projection import project, rotate


def seeds_of(block_hash, public_key, nonces, k_dim):
    picks = [seeds.pick_seed(block_hash, public_key, n, k_dim) for n in nonces]
    rotations = [seeds.rotation_seeds(block_hash, public_key, n, k_dim) for n in nonces]
    return torch.tensor(picks), torch.tensor(rotations, dtype=torch.int64)


@pytest.mark.parametrize("case", PRIMITIVES["rotate"])
def test_rotation_matches_the_network(case):
    _, rotation = seeds_of(
        case["block_hash"], case["public_key"], [case["nonce"]], len(case["x"])
    )
    [rotated] = rotate(torch.tensor([case["x"]], dtype=torch.float32), rotation)
    assert rotated.tolist() == pytest.approx(case["y"], abs=1e-5)


@given(st.integers(0, 2**31 - 4), st.integers(1, 64), st.integers(64, 300))
def test_a_batch_projects_as_the_oracle_does_each_nonce(first, k_dim, hidden_size):
    nonces = range(first, first + 3)
    hidden = torch.randn(3, hidden_size, generator=torch.Generator().manual_seed(first))
    ours = project(hidden, *seeds_of("b", "k", nonces, k_dim))
    theirs = [
        oracle.project(h, "b", "k", n, k_dim)
        for h, n in zip(hidden, nonces, strict=True)
    ]
    torch.testing.assert_close(ours, torch.stack(theirs))


def test_a_nan_anywhere_in_a_state_spoils_its_vector_alone():
    hidden = torch.ones(2, 640)
    hidden[0, 0] = torch.nan
    vectors = project(hidden, *seeds_of("b", "k", [0, 1], 12))
    assert vectors.isfinite().all(-1).tolist() == [False, True]


def test_rotation_keeps_lengths_and_has_the_moments_of_its_reflections():
    """Each random reflection in k dimensions has the mean (1 - 2/k)·I, and shrinks the
    traceless part of a second moment by 1 - 4/(k + 2). That is near uniform, not at it.
    """
    k, count = 12, 20_000
    start = torch.eye(k)[0].expand(count, k)
    rotated = (
        rotate(start, seeds_of("block", "key", range(count), k)[1]).double().numpy()
    )
    assert np.allclose(np.linalg.norm(rotated, axis=1), 1, atol=1e-5)
    axis = np.eye(k)[0]
    assert np.allclose(rotated.mean(0), (1 - 2 / k) ** (k - 1) * axis, atol=0.01)
    second = np.eye(k) / k + (1 - 4 / (k + 2)) ** (k - 1) * (
        np.diag(axis) - np.eye(k) / k
    )
    assert np.allclose(rotated.T @ rotated / count, second, atol=0.004)

    # Across the starting axis it is exactly uniform on the sphere.
    across = rotated[:, 1:] / np.linalg.norm(rotated[:, 1:], axis=1, keepdims=True)
    assert stats.kstest((across[:, 0] + 1) / 2, stats.beta(5, 5).cdf).pvalue > 0.01
    assert stats.chisquare(np.bincount(np.abs(across).argmax(1))).pvalue > 0.01


def agreement(dimensions, values):
    """Mean product of two nonces' values for one dimension, over the mean square."""
    dimensions, values = dimensions.flatten(), values.flatten().double()
    counts = dimensions.bincount()
    products = dimensions.bincount(values).square() - dimensions.bincount(
        values.square()
    )
    return float(
        products.sum() / (counts * (counts - 1)).sum() / values.square().mean()
    )


@pytest.mark.parametrize(
    ("name", "hidden_size", "floor"),
    [("qwen235b-fp8-4xh100.json", 4096, 0.7), ("minimax-fp8-2xh200.json", 3072, 0.55)],
)
def test_our_pick_and_rotation_explain_real_gpu_artifacts(name, hidden_size, floor):
    data = gpu_recording(name)
    nonces = [artifact["nonce"] for artifact in data["artifacts"]]
    picks, rotations = seeds_of(data["block_hash"], data["public_key"], nonces, 12)
    vectors = artifacts.decode([a["vector_b64"] for a in data["artifacts"]], 12)
    values = rotate(torch.from_numpy(vectors.astype(np.float32)), rotations.flip(-1))
    dimensions = pick(picks, hidden_size, 12)
    assert agreement(dimensions, values) > floor
    assert agreement(dimensions.flip(-1), values) < 0.2
