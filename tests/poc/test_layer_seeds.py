"""The layers' reflections against artifacts from real GPUs, without any weights.

Undoing the rotation and the pick of many nonces gives a block's mean final state `x`.
Had the model never met a reflection's vector `v`, then `t = √H·(x·v)` would be standard
normal, as both have length 1. A late layer that was reflected along `v` makes it large.
"""

import numpy as np
import pytest
import torch
from scipy.stats import chi2
from torch.nn.functional import normalize

from tests.poc.test_projection import seeds_of
from tests.support.data import gpu_recording
from vllm.poc import artifacts, seeds
from vllm.poc.gpu_random import direction, pick
from vllm.poc.projection import rotate

WRONG_SEEDS = [
    "{block}_layer_{layer}",
    "{block}_layer{layer}_householder",
    "{block}_{layer}_householder",
    "{block}_nonce0_layer_{layer}_householder",
    *(f"other{index}_layer_{{layer}}_householder" for index in range(20)),
]
# Seeds explain a recording if so large a sum of `t²` has less than this chance.
CHANCE = 1e-5


def mean_state(name, hidden_size):
    data = gpu_recording(name)
    nonces = [artifact["nonce"] for artifact in data["artifacts"]]
    picks, rotations = seeds_of(data["block_hash"], data["public_key"], nonces, 12)
    vectors = artifacts.decode([a["vector_b64"] for a in data["artifacts"]], 12)
    values = rotate(torch.from_numpy(vectors.astype(np.float32)), rotations.flip(-1))
    dimensions = pick(picks, hidden_size, 12).flatten()
    sums = dimensions.bincount(values.flatten(), minlength=hidden_size)
    means = sums / dimensions.bincount(minlength=hidden_size).clamp(min=1)
    return data["block_hash"], normalize(means.float(), dim=0)


def minimax():
    names = ["minimax-fp8-2xh200.json", "minimax-fp8-4xrtxpro6000-testblock.json"]
    return dict(mean_state(name, 3072) for name in names), range(30, 62)


def deepseek():
    """What its two blocks' states share says nothing of either, so it is taken out."""
    states = dict(mean_state(f"deepseek-v4-2xh200-s{n}.json", 4096) for n in (1, 2))
    first, second = states.values()
    return dict.fromkeys(states, normalize(first - second, dim=0)), range(41, 43)


def p_value(states, layers, layer_seed):
    t = []
    for block, x in states.items():
        layer_seeds = torch.tensor([layer_seed(block, layer) for layer in layers])
        t.append(len(x) ** 0.5 * direction(layer_seeds, len(x)) @ x)
    t = torch.cat(t)
    return chi2.sf(float(t.square().sum()), len(t))


@pytest.mark.parametrize("recorded", [minimax, deepseek])
def test_only_our_layer_seeds_explain_real_gpu_artifacts(recorded):
    states, layers = recorded()
    assert p_value(states, layers, seeds.layer_seed) < CHANCE
    for text in WRONG_SEEDS:

        def wrong(block, layer, text=text):
            return seeds.seed(text.format(block=block, layer=layer))

        assert p_value(states, layers, wrong) > CHANCE
