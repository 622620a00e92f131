import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from tests.poc.cli.conftest import moved, unit_vectors
from vllm.poc.cli.planning import plan

VECTORS = unit_vectors(300)


@pytest.fixture
def pair(save):
    """Files that are about `mean` apart."""

    def make(name, mean, spread=0.1, **header):
        rng = np.random.default_rng(list(name.encode()))
        claimed = moved(VECTORS, mean * rng.lognormal(0, spread, len(VECTORS)))
        reference = save(f"{name}-reference", VECTORS, **header)
        return reference, save(name, claimed, **header)

    return make


def test_the_recommendation_passes_the_honest_and_catches_the_cheat(
    poc, pair, tmp_path
):
    honest, cheat = pair("fair", 0.05), pair("cheap", 0.55, block_hash="another")
    flags = ["--honest", *honest, "--cheating", *cheat]
    run = poc("calibrate", *flags, "--json", "--plot=plot.svg")
    assert (run.code, run.json["separated"]) == (0, True)
    assert 0.2 <= run.json["dist_threshold"] <= 0.3  # The middle of the gap.
    # No mismatch in 300 bounds the rate at 1 - 0.01 ** (1 / 300).
    assert run.json["honest_mismatch_rate"] == pytest.approx(0.01523, abs=1e-5)
    assert run.json["sample_size"] == 3
    assert run.json["false_accusation_rate"] == pytest.approx(6.89e-4, rel=0.01)
    assert run.json["missed_fraud_rate"] == pytest.approx(6.89e-4, rel=0.01)
    drawing = (tmp_path / "plot.svg").read_text()
    assert "honest: fair" in drawing
    assert "cheating: cheap" in drawing

    [line] = [x for x in poc("calibrate", *flags).out.split("\n") if "recommended" in x]
    test = line.split()[1:-2]
    assert poc("compare", *honest, *test).code == 0
    assert poc("compare", *cheat, *test).code == 2


def test_it_says_which_cheat_does_not_separate(poc, pair, tmp_path):
    flags = ["--honest", *pair("fair", 0.05), "--plot=plot.png"]
    flags += ["--cheating", *pair("cheap", 0.5), "--cheating", *pair("subtle", 0.05)]
    run = poc("calibrate", *flags)
    assert (run.code, "do not separate" in run.out) == (1, True)
    assert "--dist-threshold" not in run.out
    assert (tmp_path / "plot.png").exists()
    [name] = poc("calibrate", *flags, "--json").json["not_separated"]
    assert "subtle" in name


def test_the_worst_honest_pair_sets_the_threshold(poc, pair):
    flags = ["--honest", *pair("calm", 0.01), "--cheating", *pair("cheap", 0.5)]
    assert poc("calibrate", *flags, "--json").json["dist_threshold"] < 0.25
    found = poc("calibrate", *flags, "--honest", *pair("noisy", 0.22), "--json").json
    assert found["dist_threshold"] > 0.28


def test_a_fixed_p_mismatch_is_kept_or_found_too_low(poc, pair):
    flags = ["--honest", *pair("fair", 0.05), "--cheating", *pair("cheap", 0.5)]
    assert (
        poc("calibrate", *flags, "--p-mismatch=0.1", "--json").json["p_mismatch"] == 0.1
    )
    run = poc("calibrate", *flags, "--p-mismatch=0.001")
    assert (run.code, "at --p-mismatch 0.001" in run.out) == (1, True)


def test_pairs_must_share_a_shape_and_only_cheats_may_differ_in_model(poc, pair, save):
    honest = ["--honest", *pair("fair", 0.05)]
    longer = pair("longer", 0.5, seq_len=1024)
    poc("calibrate", *honest, "--cheating", *longer).assert_error("seq_len", "1024")
    poc("calibrate", *honest, "--cheating", *longer, longer[0]).assert_error("one pair")
    two = save("a", VECTORS, model="big"), save("b", moved(VECTORS, 0.5), model="small")
    assert poc("calibrate", *honest, "--cheating", *two).code == 0
    poc("calibrate", "--honest", *two, "--cheating", *two).assert_error("'small'")


def test_the_decode_scheme_is_calibrated_from_margins_only(poc, pair, save, tmp_path):
    for name, margin in ("fair", 0.002), ("cheap", 0.1):
        rows = [{"mismatch_margin_max": margin}] * 50
        report = {"seq_len": 8, "max_tokens": 4, "per_nonce": rows}
        (tmp_path / name).write_text(json.dumps(report))
    found = poc("calibrate", "--honest=fair", "--cheating=cheap", "--json").json
    assert 0.04 < found["dist_threshold"] < 0.06
    chains = save("chains", [{"nonce": 0, "k_points": "0123"}])
    run = poc("calibrate", "--honest", chains, chains, "--cheating=cheap")
    run.assert_error("no margins", "vllm poc validate")
    run = poc("calibrate", "--honest", chains, "--cheating=cheap")
    run.assert_error("chains is not")
    run = poc("calibrate", "--honest", *pair("vectors", 0.1), "--cheating=cheap")
    run.assert_error("different schemes")


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), ratio=st.floats(1.5, 6), size=st.integers(200, 1000))
def test_the_promised_rates_hold_on_fresh_nonces(seed, ratio, size):
    rng = np.random.default_rng(seed)
    means = np.log([0.05, 0.05 * ratio])
    honest, cheating = (rng.lognormal(mean, 0.4, size) for mean in means)
    found = plan([honest], [cheating], 0.01, 0.01)
    assert max(found.false_accusation_rate, found.missed_fraud_rate) <= 0.01
    true_rates = norm.sf(np.log(found.test.dist_threshold), means, 0.4)
    counts = rng.binomial(found.sample_size, true_rates, (20_000, 2))
    accused, caught = (counts >= found.cutoff).mean(0)
    assert accused <= 0.01
    assert caught >= 0.99


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), size=st.integers(1, 300))
def test_two_samples_of_one_distribution_do_not_separate(seed, size):
    honest, cheating = np.random.default_rng(seed).lognormal(-3, 0.5, (2, size))
    assert plan([honest], [cheating], 0.01, 0.01) is None
