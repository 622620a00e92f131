"""Low-rank noise is pinned, and the C++ or Triton kernels agree with their twins."""

import hashlib
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.perturb import low_rank
from vllm.perturb.kernels import sign_twins
from vllm.perturb.kernels.blocks import name_key, signed
from vllm.perturb.kernels.segments import Segment, segment_table
from vllm.perturb.kernels.signs import SignKernels, token_row

KERNELS = SignKernels.for_device(torch.device("cpu"))
EXAMPLES = 8 if os.environ.get("TRITON_INTERPRET") == "1" else 30
NAME = "model.layers.0.mlp.up_proj.weight"
KEY = name_key(NAME)
SEEDS = st.integers(0, 2**64 - 1)


@settings(max_examples=EXAMPLES)
@given(SEEDS, st.integers(0, 63), st.integers(0, 1), st.integers(0, 400), st.data())
def test_signs_follow_their_definition(seed, component, side, index, data):
    count = data.draw(st.integers(1, 1200))
    keys = torch.tensor([[signed(seed), component], [1, 0]])
    ours = KERNELS.signs(keys, KEY, side, index, count)
    assert torch.equal(ours, sign_twins.signs(keys, KEY, side, index, count))
    expected = low_rank.signs(seed, NAME, component, side, index + count)[index:]
    assert torch.equal(ours[0].double(), expected)


def test_the_signs_never_change_and_are_unrelated():
    keys = torch.tensor([[42, 0], [42, 1], [43, 0]])
    rows = torch.cat([KERNELS.signs(keys, KEY, side, 0, 4096) for side in (0, 1)])
    assert hashlib.sha256(rows.numpy().tobytes()).hexdigest()[:16] == "f296df00eefaf7fb"
    rows = torch.cat([rows, torch.ones(1, 4096)])
    assert (rows @ rows.t() / 4096 - torch.eye(7)).abs().max() < 4 / 64


@st.composite
def layers(draw):
    """Fused and sharded weights, whose segments begin anywhere among their signs."""
    num_inputs, experts = draw(st.integers(1, 700)), []
    for _ in range(draw(st.integers(1, 3))):
        segments, out_at = [], 0
        for place in range(draw(st.integers(1, 3))):
            in_at = draw(st.integers(0, num_inputs - 1))
            in_index, out_index = draw(st.integers(0, 999)), draw(st.integers(0, 999))
            out_at += draw(st.integers(0, 5))
            count, side = draw(st.integers(1, 600)), draw(st.integers(0, 1))
            spans = in_at, num_inputs - in_at, in_index, out_at, count, out_index
            segments.append(Segment(KEY + place, side, *spans))
            out_at += count
        experts.append(segments)
    return segment_table(experts, 1820, num_inputs), 1820, num_inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@settings(max_examples=EXAMPLES)
@given(layers(), SEEDS, st.integers(1, 3), st.sampled_from(["dense", "up", "down"]))
def test_members_match_their_twin(dtype, layer, seed, rank, kind):
    (segments, num_outputs, num_inputs), top_k = layer, 1 if kind == "dense" else 2
    members = [(seed, 0.02), (seed, 0.02), (0, 0.0), (seed, -0.02), (seed // 2, 0.5)]
    tokens = torch.tensor([token_row(*member, rank) for member in members])
    rng = torch.Generator().manual_seed(seed)
    # Both are cut from wider tensors, whose other columns must stay as they are.
    wide = torch.randn(5 * top_k, num_outputs + 3, generator=rng).to(dtype)
    x = torch.randn(10 if kind == "down" else 5, num_inputs + 1, generator=rng)
    experts = gates = None
    if kind != "dense":
        experts = torch.randint(-1, len(segments) + 1, (5, 2), generator=rng)
        experts[0, 0] = 0
        gates = 0.5 + torch.rand(5, 2, generator=rng) if kind == "down" else None
    arguments = x.to(dtype)[:, 1:], segments, tokens, rank, experts, gates
    ours, twin = wide.clone(), wide.clone()
    KERNELS.add_members(ours[:, 3:], *arguments)
    sign_twins.add_members(twin[:, 3:], *arguments)
    torch.testing.assert_close(ours, twin, rtol=torch.finfo(dtype).eps, atol=3e-5)
    if dtype != torch.float32:  # They draw the same chances.
        assert (ours != twin).sum() <= 2 + (ours != wide).sum() // 50
    assert torch.equal(ours[2 * top_k : 3 * top_k], wide[2 * top_k : 3 * top_k])
    assert torch.equal(ours[:, :3], wide[:, :3])


def test_a_member_is_its_merged_matrix_on_either_side():
    x, term = torch.eye(70), {"seed": 5, "sigma": 0.25, "rank": 4, "negate": True}
    tokens = torch.tensor([token_row(5, -0.25, 4)] * 70)
    for side, shape in enumerate([(130, 70), (70, 130)]):
        y, segment = torch.zeros(70, 130), Segment(KEY, side, 0, 70, 0, 0, 130, 0)
        KERNELS.add_members(y, x, segment_table([[segment]], 130, 70), tokens, 4)
        expected = low_rank.noise(NAME, shape, [term]).float()
        assert torch.equal(y, expected if side else expected.t())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_noise_below_half_a_step_is_kept_on_average(dtype):
    """In each row, and in each column over the members."""
    step, seeds = torch.finfo(dtype).eps, range(256)
    y, x = torch.full((256, 256), -1.5, dtype=dtype), torch.ones(256, 1, dtype=dtype)
    table = segment_table([[Segment(KEY, 0, 0, 1, 0, 0, 256, 0)]], 256, 1)
    tokens = torch.tensor([token_row(seed, step / 4, 1) for seed in seeds])
    KERNELS.add_members(y, x, table, tokens, 1)
    terms = ({"seed": seed, "sigma": step / 4, "rank": 1} for seed in seeds)
    intended = torch.cat([low_rank.noise(NAME, (256, 1), [t]).t() for t in terms])
    kept = (y.double() + 1.5) / intended
    assert set(kept.unique().tolist()) == {0, 4}
    assert abs(kept.mean() - 1) < 0.03
    assert max((kept.mean(side) - 1).abs().max() for side in (0, 1)) < 0.4


def test_nan_stays_nan_and_in_its_own_row():
    x, y = torch.ones(2, 8, dtype=torch.bfloat16), torch.zeros(2, 8).bfloat16()
    x[0, 0] = torch.nan
    table = segment_table([[Segment(KEY, 0, 0, 8, 0, 0, 8, 0)]], 8, 8)
    KERNELS.add_members(y, x, table, torch.tensor([token_row(1, 1.0, 1)] * 2), 1)
    assert y.isnan().tolist() == [[True] * 8, [False] * 8]


def test_what_would_leave_its_tensors_is_refused():
    whole = Segment(KEY, 0, 0, 8, 0, 0, 8, 0)
    with pytest.raises(ValueError, match="overlaps"):
        segment_table([[whole, whole._replace(out_at=7)]], 16, 8)
    with pytest.raises(ValueError, match="exceeds 8 by 7"):
        segment_table([[whole]], 8, 7)
    table, tokens = segment_table([[whole]], 8, 8), torch.zeros(2, 2, dtype=torch.int64)
    with pytest.raises(ValueError, match="the rows of 2 tokens"):
        KERNELS.add_members(torch.zeros(3, 8), torch.zeros(3, 8), table, tokens, 1)
    quantised = torch.zeros(2, 8, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="cannot run from"):
        KERNELS.add_members(torch.zeros(2, 8), quantised, table, tokens, 1)
