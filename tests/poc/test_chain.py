"""The decode scheme's mathematics."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import oracle
from tests.support.data import gpu_recording
from vllm.poc import chain, seeds
from vllm.poc.chain import Salt
from vllm.poc.gpu_random import pick
from vllm.poc.spans import row_spans

words = st.integers(0, 2**32 - 1)


def test_the_codebook_is_checked(tmp_path):
    assert np.array_equal(chain.load_codebook(), oracle.CODEBOOK)
    text, path = chain.CODEBOOK_PATH.read_text(), tmp_path / "codebook.hex"
    for damaged in ["d" + text[1:], text[:-129], "not hex"]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match="not the protocol's codebook"):
            chain.load_codebook(path)


@given(words, st.integers(0, 15), st.integers(1, 4096), st.sampled_from(Salt))
def test_step_seeds(base, point, step, salt):
    previous = torch.tensor(point, dtype=torch.int32)
    ours = chain.step_seeds(torch.tensor(base), previous, torch.tensor(step), salt)
    assert ours == oracle.step_seed(base, point, step, int(salt))


def test_routing_wraps_around():
    assert chain.routing_table(4, 2)[3].tolist() == [101, -10_000, -10_000, 102]


def test_a_step_recorded_once_replays_for_other_points():
    """As under a CUDA graph: a value that the host read would fail or go stale."""

    def step(hidden, codebook, base, points, steps, rows):
        picks = chain.step_seeds(base, points, steps, Salt.PICK)
        points = chain.scores(hidden, picks, codebook).argmax(-1)
        inputs = chain.step_seeds(base, points, steps + 1, Salt.INPUT)
        return row_spans(rows, inputs, hidden.shape[-1])

    def arguments(seed):
        rng = torch.Generator().manual_seed(seed)
        numbers = (torch.randint(n, [5], generator=rng) for n in (2**32, 16, 256, 5))
        return torch.randn(5, 300, generator=rng), chain.load_codebook(), *numbers

    recorded = make_fx(step, tracing_mode="fake")(*arguments(0))
    assert recorded(*arguments(1)).equal(step(*arguments(1)))


def hit_rate(recording, salt=Salt.PICK, lag=0):
    """Estimate the mean hidden state from half the chains, and predict the others."""
    identity = recording["block_hash"], recording["public_key"]
    codebook, width = chain.load_codebook(), recording["hidden_size"]
    chains = []
    for artifact in recording["artifacts"]:
        nonce = artifact["nonce"]
        points = torch.tensor([int(digit, 16) for digit in artifact["k_points"]])
        base = torch.tensor(seeds.input_seeds(*identity, nonce, False))
        steps = torch.arange(1, len(points)) + lag
        first = torch.tensor([seeds.first_point_seed(*identity, nonce)])
        later = chain.step_seeds(base, points[:-1], steps, salt)
        chains.append((points, torch.cat([first, later])))
    mean = torch.zeros(width)
    for points, picks in chains[::2]:
        dimensions = pick(picks, width, chain.SPHERE_DIM)
        mean.index_add_(0, dimensions.flatten(), codebook[points].flatten())
    hits = [
        chain.scores(mean.expand(len(picks), -1), picks, codebook).argmax(-1) == points
        for points, picks in chains[1::2]
    ]
    return torch.cat(hits).float().mean()


def test_our_seed_chain_predicts_points_from_real_gpus():
    recording = gpu_recording("minimax-decode-2xh200.json")
    rates = (
        hit_rate(recording),
        hit_rate(recording, Salt.INPUT),
        hit_rate(recording, lag=1),
    )
    assert rates[0] > 0.17
    assert max(rates[1:]) < 0.12
