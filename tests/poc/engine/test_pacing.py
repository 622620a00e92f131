"""Whole rounds on the real scheduler, with each model's cache and a simulated clock."""

import random

import numpy as np
import pytest

from benchmarks.window.simulated import SETUPS, WINDOW, base_config, early_share, ratio
from benchmarks.window.simulation import Simulation
from vllm.poc.engine.costs import Costs, Load, StepTimes
from vllm.poc.engine.pacing import Pacer

CLOSES, SCALE = (WINDOW - 2,), 16
_, H200, _, DEEPSEEK, GLM, SLOW = SETUPS


@pytest.fixture(scope="module")
def base(tiny_model):
    return base_config(tiny_model("qwen3"))


@pytest.mark.parametrize("setup", [H200, DEEPSEEK, GLM], ids=lambda setup: setup.name)
def test_a_first_round_ends_more_nonces_in_its_window(base, setup):
    host = Simulation(base, setup, SCALE, is_uneven=True)
    ours, network = host.ours(WINDOW, CLOSES), host.network(WINDOW)
    assert ratio(ours, network, np.array(CLOSES)) >= 1.06
    assert early_share(ours, WINDOW - 2) >= 0.2
    assert (ours.num_preempted, ours.num_mixed_steps) == (0, 0)
    # Only MiniMax's cache grows enough for staggered waves to fit many more.
    assert (ours.largest_batch > 1.1 * setup.wave) == (setup is H200)


def test_minimax_gains_a_tenth_once_its_steps_have_been_timed(base):
    host = Simulation(base, H200, SCALE // 2)
    host.ours(WINDOW / 4, CLOSES)
    ours, network = host.ours(WINDOW + 2, CLOSES), host.network(WINDOW + 2)
    assert ratio(ours, network, WINDOW + np.arange(-2, 3)) >= 1.1


def test_a_wave_of_96_seconds_is_split_for_the_early_share(base):
    host = Simulation(base, SLOW, 2 * SCALE, is_uneven=True)
    assert host.whole_waves(WINDOW / 3).paid(WINDOW / 3) == 0
    assert early_share(host.ours(WINDOW + 2, CLOSES), WINDOW) >= 0.2


def test_a_round_that_outlives_its_estimate_goes_on_at_the_full_rate(base):
    host = Simulation(base, GLM, 2 * SCALE)
    ends = np.unique(host.ours(200, (100,)).ends, return_counts=True)
    assert set(ends[1][ends[0] > 100]) == {GLM.wave}
    assert ends[0][ends[0] <= 100].max() > 95


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_fits_the_cache_and_never_idles(seed):
    rng = random.Random(seed)
    num_turns = rng.choice([0, 1, 3, 16, 40])
    blocks = [rng.randint(1, 4) + age // 4 for age in range(num_turns + 1)]
    blocks[0] = blocks[min(1, num_turns)]
    num_blocks, largest = rng.randint(max(blocks), 400), rng.randint(1, 64)
    pacer = Pacer(blocks, num_blocks, largest)
    costs = Costs(*(rng.choice([0.001, 0.01, 0.1]) for _ in range(4)))
    closes, ages, now, num_ended = (rng.uniform(0.1, 30),), {}, 0.0, 0
    for _ in range(300):
        if room := pacer.room(ages, num_ended, now, closes, costs):
            ages[0] = room
        assert 0 < sum(ages.values()) <= largest
        assert sum(n * blocks[age] for age, n in ages.items()) <= num_blocks
        now += costs.turn + room * costs.prompt + sum(ages.values()) * costs.token
        num_ended += ages.pop(num_turns, 0)
        ages = {age + 1: n for age, n in ages.items()}


@pytest.mark.parametrize("num_stages", [1, 4])
def test_costs_are_learned_through_stalls(num_stages):
    times, rng = StepTimes(256, 256, num_stages), random.Random(0)
    assert times.costs() is None
    for _ in range(2000):
        load = Load(*rng.choice([(32_768, True), (100, False), (700, False)]))
        stall = 20 * (rng.random() < 0.05)
        times.add(load, 0.02 + 1e-4 * load.num_tokens + stall)
    costs = times.costs()
    expected = 0.02 * num_stages, 1e-4, 256e-4
    assert costs[:3] == pytest.approx(expected, rel=0.02)
