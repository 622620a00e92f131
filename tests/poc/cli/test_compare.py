import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.poc.cli.conftest import encoded, moved, unit_vectors
from tests.support.data import ROOT, gpu_recording_path
from vllm.poc.cli.verdicts import fraud_cutoff, p_value
from vllm.poc.validation import StatTest

VECTORS = unit_vectors(100)
PNG = b"\x89PNG"


@pytest.mark.parametrize(
    ("a", "b", "threshold", "mean", "share", "code"),
    [
        ("qwen235b-fp8-4xh100", "qwen235b-fp8-2xb200", 0.2, 0.090, "2.6%", 0),
        ("minimax-fp8-2xh200", "minimax-awq4-2xh200", 0.75, 0.735, "44%", 2),
    ],
)
def test_the_known_results_from_gpus(poc, a, b, threshold, mean, share, code):
    paths = [gpu_recording_path(f"{name}.json") for name in (a, b)]
    flags = ["--dist-threshold", threshold, "--p-mismatch", 0.1, "--json"]
    run = poc("compare", *paths, *flags)
    assert (run.code, run.json["fraud_detected"]) == (code, code == 2)
    assert round(run.json["distances"]["mean"], 3) == mean
    assert f"{100 * run.json['n_mismatch'] / run.json['n_total']:.2g}%" == share


def test_common_nonces_are_matched_in_any_order(poc, save):
    claimed = encoded(moved(VECTORS, np.arange(100) / 100))
    a, b = VECTORS[:60], claimed[:9:-1]
    files = save("a", a, dtype="float32"), save("b", b, dtype="float32")
    run = poc("compare", *files, "--dist_threshold=0.565", "--json")
    found = run.json
    assert (found["n_a"], found["n_b"], found["n_total"]) == (60, 90, 50)
    assert found["mismatch_nonces"] == [57, 58, 59]
    expected = {"min": 0.1, "mean": 0.345, "p50": 0.345, "p90": 0.541, "max": 0.59}
    for name, value in expected.items():
        assert found["distances"][name] == pytest.approx(value, abs=0.001)
    assert found["p_value"] == pytest.approx(1.892e-5, rel=0.001)
    assert run.code == 2
    run = poc("compare", *files, "--dist-threshold=0.565", "--p-mismatch=0.1")
    assert run.code == 0
    for word in "n_total", "n_mismatch", "p_value", "fraud_detected", "57, 58, 59":
        assert word in run.out


def test_a_malformed_vector_counts_only_against_the_prover(poc, save):
    good, bad = encoded(VECTORS), encoded(VECTORS)
    bad[3]["vector_b64"], bad[4]["vector_b64"] = "not base64", None
    files = save("good", good), save("bad", bad)
    found = poc("compare", *files, "--json").json
    assert (found["mismatch_nonces"], found["n_malformed"]) == ([3, 4], 2)
    found = poc("compare", *reversed(files), "--json").json
    assert (found["n_mismatch"], found["excluded_nonces"]) == (0, [3, 4])
    files = save("nan", VECTORS * np.nan), files[0]
    poc("compare", *files).assert_error("nan has no finite vector")


@pytest.mark.parametrize(
    "other",
    [
        {"block_hash": "later"},
        {"public_key": "theirs"},
        {"seq_len": 1024},
        {"k_dim": 16},
        {"model": "another"},
        {"poc_stronger_rng": True},
    ],
    ids=str,
)
def test_files_for_different_challenges_get_no_verdict(poc, save, other):
    [(name, value)] = other.items()
    vectors = unit_vectors(100, k_dim=other.get("k_dim", 12))
    files = save("a", VECTORS, model="m"), save("b", vectors, **{"model": "m"} | other)
    poc("compare", *files, "--json").assert_error(name, repr(value))
    assert poc("compare", *files, "--model=m").code == (0 if name == "model" else 1)


def test_files_with_no_common_nonce_get_no_verdict(poc, save):
    files = save("a", VECTORS), save("b", encoded(VECTORS, first=100))
    poc("compare", *files).assert_error("no nonce in common", "from 100 to 199")


def test_unrelated_vectors_are_fraud_only_if_the_challenge_is_known(poc, save):
    a, reply = save("a", VECTORS), {"block_hash": None, "public_key": None}
    run = poc("compare", a, save("same", VECTORS, **reply))
    assert (run.code, "does not state block_hash" in run.err) == (0, True)
    other = save("other", unit_vectors(100, seed=9), **reply)
    poc("compare", a, other).assert_error("unrelated", "--block-hash, --public-key")
    assert poc("compare", a, other, "--block-hash=block", "--public-key=key").code == 2


def test_a_file_does_not_choose_its_own_threshold(poc, save):
    files = save("a", VECTORS), save("b", moved(VECTORS, 0.5), dist_threshold=2)
    run = poc("compare", *files)
    assert (run.code, "suggests --dist-threshold 2" in run.err) == (1, True)
    assert poc("compare", *files, "--network=deepseek").code == 2


def test_text_from_a_file_cannot_steer_the_terminal(poc, save, tmp_path):
    path = save("\x1b[2J$x^$", VECTORS, block_hash="\x1b[2J\n\ud800", seq_len=None)
    run = poc("compare", path, path, "--plot", "plot.png")
    assert run.code == 0
    assert "\x1b" not in run.out + run.err
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


def test_the_histogram_shows_the_threshold_and_the_count(poc, save, tmp_path):
    files = save("a", VECTORS), save("b", moved(VECTORS, 0.1))
    poc("compare", *files, "--dist-threshold=0.3", "--plot=plot.svg")
    drawing = (tmp_path / "plot.svg").read_text()
    assert "dist_threshold 0.3" in drawing
    assert "b against a (100 nonces)" in drawing
    poc("compare", *files, "--plot=plot.txt").assert_error(".png")
    poc("compare", *files, "--plot=no/plot.png").assert_error("cannot write")


def chains(*texts):
    return [{"nonce": nonce, "k_points": text} for nonce, text in enumerate(texts)]


def test_chains_pass_only_if_no_margin_could_make_them_fraud(poc, save):
    a = save("a", chains("0123", "4567", "89ab", "cdef"))
    b = save("b", chains("0123", "45ff", "89ff", "cdef"))
    assert poc("compare", a, a).code == 0
    assert poc("compare", a, b, "--p-mismatch=0.3").code == 0
    run = poc("compare", a, b, "--json")
    assert (run.code, run.json["fraud_detected"], run.json["n_diverged"]) == (
        1,
        None,
        2,
    )
    assert run.json["first_differing_step"]["max"] == 2
    assert "vllm poc validate" in run.err
    broken = save("broken", chains("0123", "45xx", "89"))
    assert poc("compare", broken, broken, "--json").json["n_diverged"] == 2
    poc("compare", a, a, "--max-tokens=256").assert_error("given as 256", "have 3")
    poc("compare", a, a, "--plot=p.png").assert_error("no distances")
    poc("compare", a, save("longer", chains("01234"))).assert_error("max_tokens")
    poc("compare", a, save("vectors", VECTORS)).assert_error("different schemes")


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["dig"],
        ["compare", "a"],
        ["compare", "a", "a", "--p-mismatch=1.5"],
        ["compare", "a", "a", "--dist-threshold=nan"],
        ["compare", "a", "a", "--seq-len=0"],
        ["compare", "a", "missing"],
        ["compare", "a", "."],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_with_1_and_never_with_2(poc, save, args):
    save("a", VECTORS)
    poc(*args).assert_error("error")


@pytest.mark.parametrize(
    "name",
    ["mine", "validate", "compare", "calibrate", "selftest", "versus", "tune", "audit"],
)
def test_every_flag_is_in_the_manual(poc, name):
    run = poc(name, "--help")
    flags = set(re.findall(r"^  (?:-\w[ A-Z]*, )?(--[\w-]+)", run.out, re.MULTILINE))
    manual = (ROOT / "docs/commands.md").read_text()
    manual += (ROOT / "docs/replay.md").read_text() if name == "audit" else ""
    assert (run.code, "--json" in flags) == (0, True)
    assert [flag for flag in flags - {"--help"} if flag not in manual] == []


RATES = st.sampled_from([0, 0.001, 0.01, 0.1, 0.25, 0.5, 1])


@settings(max_examples=30)
@given(n_total=st.integers(1, 300), p_mismatch=RATES, fraud_threshold=RATES)
def test_the_cutoff_is_where_fraud_begins(n_total, p_mismatch, fraud_threshold):
    test = StatTest(0, p_mismatch, fraud_threshold)
    cutoff = fraud_cutoff(n_total, test)
    assert p_value(cutoff - 1, n_total, test) >= fraud_threshold
    assert cutoff > n_total or p_value(cutoff, n_total, test) < fraud_threshold
