import base64
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import gpu_recording
from vllm.poc import artifacts
from vllm.poc.validation import StatTest, distances, judge

GOOD = artifacts.encode(0, np.array([0.6, 0.8]))["vector_b64"]


def test_vectors_are_little_endian_float16():
    encoded = artifacts.encode(3, np.array([1.0, -2.0], np.float32))
    assert encoded == {
        "nonce": 3,
        "vector_b64": base64.b64encode(b"\x00\x3c\x00\xc0").decode(),
    }
    assert artifacts.decode([encoded["vector_b64"]], 2).tolist() == [[1.0, -2.0]]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "!!!!",
        "é",
        "AAA=",
        "AAAA",
        "AAAAAAAA",
        f" {GOOD}",
        GOOD[:-1],
        "AH4AAA==",
        "AHwAAA==",
    ],
)
def test_an_unusable_vector_mismatches_at_any_threshold(text):
    computed, received = (
        artifacts.decode([GOOD] * 2, 2),
        artifacts.decode([GOOD, text], 2),
    )
    verdict = judge([7, 8], computed, received, StatTest(dist_threshold=1e300))
    assert (verdict.n_total, verdict.mismatch_nonces) == (2, [8])


@given(st.lists(st.text(max_size=12), max_size=4))
def test_any_text_decodes_to_a_row(texts):
    assert artifacts.decode(texts, 2).shape == (len(texts), 2)


def test_a_distance_at_the_threshold_matches():
    received = np.array([[0.5], [0.5005]], np.float16)
    assert judge([1, 2], np.zeros((2, 1)), received, StatTest(0.5)).mismatch_nonces == [
        2
    ]


def test_what_we_could_not_compute_is_not_held_against_the_prover():
    computed = np.array([[np.nan], [0.0], [np.inf]])
    verdict = judge([4, 5, 6], computed, np.array([[1.0], [0.0], [np.nan]]), StatTest())
    assert (verdict.n_total, verdict.n_mismatch, verdict.fraud_detected) == (
        1,
        0,
        False,
    )
    assert (verdict.n_excluded, verdict.excluded_nonces) == (2, [4, 6])


@given(st.integers(1, 200), st.floats(0, 1), st.sampled_from([0, 0.001, 0.1, 1]))
def test_the_p_value_is_the_binomial_tail(total, fraction, p):
    wrong = int(total * fraction)
    received = (np.arange(total) < wrong).astype(float)[:, None]
    verdict = judge(
        range(total), np.zeros((total, 1)), received, StatTest(0.5, p, 0.01)
    )
    tail = sum(
        comb(total, i) * p**i * (1 - p) ** (total - i) for i in range(wrong, total + 1)
    )
    assert verdict.p_value == pytest.approx(tail)
    assert verdict.fraud_detected == (tail < 0.01)


@pytest.mark.parametrize(
    ("names", "threshold", "mean", "share", "fraud"),
    [
        (["qwen235b-fp8-4xh100", "qwen235b-fp8-2xb200"], 0.2, 0.090, 0.026, False),
        (["minimax-fp8-2xh200", "minimax-awq4-2xh200"], 0.75, 0.735, 0.44, True),
    ],
)
def test_real_gpu_pairs_get_their_known_verdicts(names, threshold, mean, share, fraud):
    first, second = (
        {
            a["nonce"]: a["vector_b64"]
            for a in gpu_recording(f"{name}.json")["artifacts"]
        }
        for name in names
    )
    nonces = sorted(first.keys() & second.keys())
    a, b = (artifacts.decode([side[n] for n in nonces], 12) for side in (first, second))
    verdict = judge(nonces, a, b, StatTest(threshold, 0.1))
    assert distances(a, b).mean() == pytest.approx(mean, abs=0.001)
    assert verdict.n_mismatch / verdict.n_total == pytest.approx(share, rel=0.02)
    assert verdict.fraud_detected is fraud
