"""The noise is pinned, and the C++ or Triton kernel gives its twin's very bits."""

import hashlib
import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm.perturb.kernels import Kernel, twins
from vllm.perturb.kernels.blocks import DTYPES, Block, Layout, Noise, name_key

CPU = torch.device("cpu")
KERNEL = Kernel.for_device(CPU)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
FP8 = torch.float8_e4m3fn
NAME = name_key("model.embed_tokens.weight")


def run(kernel, base, layout, steps):
    out, noise = base.clone(), Noise(steps, CPU)
    kernel(out, base, layout, noise)
    return out, int(noise.num_changed)


def normals(seed, count, name=NAME):
    zeros = torch.zeros(count)
    layout = Layout(zeros, [Block(1, count, 0, 0, 1, name, 0, 0)])
    return run(KERNEL, zeros, layout, [(seed, 1.0)])[0]


def assert_matches_twin(base, layout, steps):
    ours, ours_changed = run(KERNEL, base, layout, steps)
    twin, twin_changed = run(twins.perturb, base, layout, steps)
    assert torch.equal(ours.view(torch.uint8), twin.view(torch.uint8))
    assert ours_changed == twin_changed == (twin.float() != base.float()).sum()


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_known_answers(word, expected):
    words = twins.philox(word % 2**64, torch.tensor(word), word)
    assert [int(w) for w in words] == expected


def test_the_noise_never_changes():
    noise = normals(42, 1 << 16)
    assert noise[:2].tolist() == [1.2710191011428833, 1.1537615060806274]
    assert (
        hashlib.sha256(noise.numpy().tobytes()).hexdigest()[:16] == "3abe6a2ef7a8c921"
    )


def test_the_noise_is_box_muller_as_the_manual_states():
    groups = torch.arange(4096)
    words = torch.stack(twins.philox(7, groups, NAME), -1).flatten()
    radius = (-2 * (((words >> 12).double() + 0.5) / 2**20).log()).sqrt()
    angle = math.pi / 2 * ((words >> 2 & 1023).double() + 0.5) / 1024
    signs = 1 - 2 * torch.stack([words & 1, words >> 1 & 1], -1)
    exact = signs * radius[:, None] * torch.stack([angle.cos(), angle.sin()], -1)
    assert (normals(7, 8 * len(groups)) - exact.flatten()).abs().max() < 2e-4


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is too slow")
def test_the_noise_is_normal_and_independent_across_seeds_names_and_places():
    count = 1 << 20
    noise = normals(1, count)
    cdf = torch.special.ndtr(noise.sort().values.double())
    # Kolmogorov-Smirnov at the 0.1% level.
    assert (cdf - torch.arange(count) / count).abs().max() < 1.95 / math.sqrt(count)
    others = [normals(2, count), normals(1 + 2**32, count), normals(1, count, NAME + 1)]
    for other in others + [noise.roll(lag) for lag in (1, 2, 4, 8)]:
        for power in (1, 2):
            pair = torch.stack([noise**power, other**power])
            assert abs(torch.corrcoef(pair)[0, 1]) < 4 / math.sqrt(count)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=6 if INTERPRETED else 40)
@given(
    rows=st.integers(1, 5),
    cols=st.sampled_from([1, 3, 8, 37, 1024, 2100]),
    index=st.integers(0, 9) | st.integers(2**35 - 50, 2**35),
    gap=st.integers(0, 5),
    is_transposed=st.booleans(),
    steps=st.lists(
        st.tuples(st.integers(0, 2**64 - 1), st.sampled_from([1e-4, -0.02, 30.0])),
        min_size=1,
        max_size=3,
    ),
)
def test_any_blocks_match_the_twin(dtype, rows, cols, index, gap, is_transposed, steps):
    generator = torch.Generator().manual_seed(0)
    size = rows * (cols + gap)
    base = torch.randn(size + 9, generator=generator).to(dtype)
    scales = torch.rand(800, generator=generator) / 10
    scales[4] = 0
    strides = (1, rows) if is_transposed else (cols + gap, 1)
    blocks = [
        Block(rows, cols, 2, *strides, NAME, index, cols + 7, 3, 140, 1, 1, 5, 1, 4),
        Block(1, 5, size + 3, 0, 1, -NAME, 0, 0, col_shift=3),
    ]
    assert_matches_twin(base, Layout(base, blocks, scales), steps)


@pytest.mark.parametrize("sigma", [1e-30, 1e-3, 1.0, 1000.0])
def test_every_fp8_code_rounds_and_clamps_as_the_twin_does(sigma):
    codes = torch.tensor([c for c in range(256) if c & 0x7F != 0x7F], dtype=torch.uint8)
    base = codes.repeat(32).view(FP8)
    layout = Layout(base, [Block(1, len(base), 0, 0, 1, NAME, 0, 0, col_shift=20)])
    assert_matches_twin(base, layout, [(3, sigma)])
    assert run(KERNEL, base, layout, [(3, sigma)])[0].float().abs().max() == 448


def test_a_list_is_rounded_once():
    # Each term alone is far less than half a step of bfloat16.
    base = torch.ones(4096, dtype=torch.bfloat16)
    layout = Layout(base, [Block(1, len(base), 0, 0, 1, NAME, 0, 0)])
    assert run(KERNEL, base, layout, [(5, 2**-12)])[1] == 0
    assert run(KERNEL, base, layout, [(5, 2**-12)] * 16)[1] > 1000


def test_plans_and_tensors_that_do_not_fit_are_refused():
    weight = torch.zeros(8, dtype=FP8)
    block = Block(2, 4, 0, 4, 1, NAME, 0, 4, col_shift=2)
    for wrong in ({"offset": 1}, {"col_stride": -1}, {"rows": 0}, {"scale_offset": 1}):
        with pytest.raises(ValueError, match="does not fit"):
            Layout(weight, [block._replace(**wrong)])
    with pytest.raises(ValueError, match="cannot perturb"):
        Layout(weight.int(), [block])
    for other in (weight[:7], weight.half(), torch.zeros(16, dtype=FP8)[::2]):
        with pytest.raises(ValueError, match="the layout is for"):
            KERNEL(other, weight, Layout(weight, [block]), Noise([(1, 1.0)], CPU))
