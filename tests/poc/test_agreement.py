"""The rule by which a path agrees with the plain one, on recordings from real GPUs."""

import numpy as np
import pytest

from tests.support.data import gpu_recording
from vllm.poc import artifacts
from vllm.poc.agreement import MAX_NONCES, VECTORS, Outcome, weigh
from vllm.poc.validation import distances


def recorded_gaps(*names):
    sides = [
        {a["nonce"]: a["vector_b64"] for a in gpu_recording(name)["artifacts"]}
        for name in names
    ]
    nonces = sorted(sides[0].keys() & sides[1].keys())
    return distances(*(artifacts.decode((s[n] for n in nonces), 12) for s in sides))


def check(rng, gaps, floors, threshold):
    """Draws nonces as the self-check does, until the rule has decided."""
    drawn = rng.choice(gaps, MAX_NONCES + 32), rng.choice(floors, MAX_NONCES + 32)
    for size in range(4, MAX_NONCES + 32, 32):
        if finding := weigh(*(x[:size] for x in drawn), VECTORS.judged_at(threshold)):
            return finding.outcome


@pytest.fixture(scope="module")
def honest():
    return recorded_gaps("qwen235b-fp8-4xh100.json", "qwen235b-fp8-2xb200.json")


# MiniMax's honest hosts are about three times as far apart as these.
@pytest.mark.parametrize(("noise", "threshold"), [(1, None), (1, 0.2), (3, 0.75)])
def test_the_noise_between_two_honest_gpus_raises_no_alarm(honest, noise, threshold):
    rng, gaps = np.random.default_rng(0), noise * honest
    assert {check(rng, gaps, gaps, threshold) for _ in range(2000)} == {Outcome.AGREES}


def test_a_path_as_wrong_as_four_bit_weights_is_found(honest):
    rng = np.random.default_rng(0)
    gaps = recorded_gaps("minimax-fp8-2xh200.json", "minimax-awq4-2xh200.json")
    found = [check(rng, gaps, honest, 0.75) for _ in range(500)]
    assert found.count(Outcome.DIFFERS) >= 495


def test_unrelated_vectors_are_found_however_noisy_the_model_is(honest):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1000, 12))
    gaps = distances(*(x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b)))
    assert {check(rng, gaps, 3 * honest, 0.75) for _ in range(500)} == {Outcome.DIFFERS}


@pytest.mark.parametrize(
    ("gap", "floor", "outcome"),
    [
        (0, 0, Outcome.AGREES),
        (0.009, 0, Outcome.AGREES),
        (0.02, 0, Outcome.DIFFERS),
        (np.nan, 0, Outcome.DIFFERS),
        (np.nan, np.nan, Outcome.NOT_FINITE),
        (1.4, 1.4, Outcome.NOT_REPEATABLE),
    ],
)
def test_an_exact_model_is_held_to_little(gap, floor, outcome):
    assert check(np.random.default_rng(0), [gap], [floor], None) is outcome
