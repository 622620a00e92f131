"""This file tests the C++ kernels, or Triton's on a GPU or under TRITON_INTERPRET=1."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import oracle
from tests.support.data import PRIMITIVES
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch
from vllm.poc import seeds
from vllm.poc.gpu_random import direction
from vllm.poc.kernels import TWINS, Kernels, twins
from vllm.poc.spans import Span, input_spans

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNELS = Kernels.for_device(DEVICE)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def filled(size, spans, dtype=torch.float32):
    out = torch.full((size,), 99.0, dtype=dtype, device=DEVICE)
    KERNELS.fill_normal(out, spans)
    return out.cpu()


def states(*shape, dtype):
    generator = torch.Generator().manual_seed(sum(shape))
    scales = torch.randn(shape[-1], generator=generator).exp()
    return (torch.randn(shape, generator=generator) * scales).to(dtype)


def test_the_intended_back_end_is_under_test():
    triton = DEVICE.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    assert KERNELS.name == ("Triton" if triton else "C++")


@pytest.mark.parametrize("case", PRIMITIVES["inputs"])
def test_inputs_match_the_network(case):
    size = case["seq_len"] * case["hidden_size"]
    identity = (
        case["block_hash"],
        case["public_key"],
        case["nonce"],
        case["poc_stronger_rng"],
    )
    values = filled(size, input_spans(seeds.input_seeds(*identity), size, 0, size))
    assert values.tolist() == pytest.approx(case["values"], abs=1e-6)


@settings(max_examples=40)
@given(st.integers(1, 20_000), st.booleans(), st.floats(0, 1), st.floats(0, 1))
def test_any_chunk_is_that_slice_of_the_whole_input(size, stronger, a, b):
    begin, end = sorted([int(a * size), int(b * size)])
    input_seeds = seeds.input_seeds("b", "k", size, stronger)
    whole = filled(size, input_spans(input_seeds, size, 0, size))
    assert np.allclose(
        whole, oracle.inputs(f"b_k_nonce{size}", size, stronger), 0, 2e-6
    )
    chunk = filled(
        end - begin + 6, input_spans(input_seeds, size, begin, end, offset=3)
    )
    assert chunk.tolist() == [99.0] * 3 + whole[begin:end].tolist() + [99.0] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_match_the_twin_and_round_to_nearest(dtype):
    spans = [Span(2**32 - 1, 30_001, 0, 30_001, 0), Span(0, 9000, 4400, 4700, 30_001)]
    exact, expected = filled(30_301, spans), torch.empty(30_301)
    twins.fill_normal(expected, spans)
    torch.testing.assert_close(exact, expected, rtol=0, atol=2e-6)
    assert torch.equal(filled(30_301, spans, dtype), exact.to(dtype))


@pytest.mark.parametrize("width", [257, 3072])
def test_rows_seeded_on_the_device_match_the_twin(width):
    rows, seeds = torch.tensor([[3, 0], [2**32 - 1, 7]])
    expected = torch.zeros(5, width)
    ours = expected.to(DEVICE, copy=True)
    twins.fill_rows(expected, rows, seeds)
    KERNELS.fill_rows(ours, rows.to(DEVICE), seeds.to(DEVICE))
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=2e-6)
    with pytest.raises(ValueError, match="an int64 seed per row"):
        KERNELS.fill_rows(ours, rows.to(DEVICE), seeds[:1].to(DEVICE))


def test_a_hash_of_zero_is_clamped():
    # The seed that cancels key 0's mixing: 5 * rotl(seed, 13) + 0xE6546B64 == 0.
    rotated = -0xE6546B64 * pow(5, -1, 2**32) % 2**32
    seed = (rotated >> 13 | rotated << 19) % 2**32
    assert oracle.mix([0], seed) == 0
    radius = filled(2, [Span(seed, 2, 0, 2, 0)]).norm()
    assert float(radius) == pytest.approx(np.sqrt(-2 * np.log(1e-10)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 1), (2, 7), (1, 5, 576), (2, 4, 261), (9, 4096)])
def test_reflection_is_the_twins_bit_for_bit(shape, dtype):
    x, v = states(*shape, dtype=dtype), direction(torch.tensor(5), shape[-1])
    expected = torch.empty_like(x)
    twins.reflect(expected, x, v.to(dtype))
    on_device = x.to(DEVICE, copy=True)
    assert torch.equal(KERNELS.reflect(on_device, v.to(DEVICE)).cpu(), expected)
    assert torch.equal(on_device.cpu(), x)


def there(*tensors):
    return [each.to(DEVICE, copy=True) for each in tensors]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 7), (3, 576), (2, 3072)])
def test_the_fused_add_is_two_reflections_and_upstreams_norm(shape, dtype):
    x, residual, weights = states(3, *shape, dtype=dtype)
    v, weight = direction(torch.tensor(5), shape[-1]), weights[0]
    total = TWINS.reflect(x, v) + TWINS.reflect(residual, v)
    normed = torch.rms_norm(total.float(), shape[-1:], weight.float(), 0.1).to(dtype)
    for kernels in (KERNELS, TWINS):
        args = there(x, residual, v, weight)
        [alone] = kernels.reflect_add(*args[:3])
        new = kernels.reflect_add(*args, 0.1)
        assert torch.equal(args[0].cpu(), x)
        assert torch.equal(args[1].cpu(), residual)
        kernels.reflect_add(*args, 0.1, in_place=True)
        assert all(torch.equal(each.cpu(), total) for each in (alone, new[0], args[1]))
        assert torch.equal(args[0], new[1])
        step = max(torch.finfo(dtype).eps, 1e-6)
        torch.testing.assert_close(new[1].cpu(), normed, rtol=step, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 3, 7), (2, 4, 576)])
def test_the_fused_mix_is_two_reflections_and_upstreams_mix(shape, dtype):
    streams, x = states(*shape, dtype=dtype), states(*shape[::2], dtype=dtype)
    v = direction(torch.tensor(5), shape[-1])
    post, comb = (states(*shape[:2], n, dtype=torch.float32) for n in (1, shape[1]))
    ours, twins_ = there(x, streams, v, post, comb), streams.clone()
    KERNELS.reflect_mix(*ours)
    TWINS.reflect_mix(x, twins_, v, post, comb)
    assert torch.equal(ours[1].cpu(), twins_)
    reflected = TWINS.reflect(x, v), TWINS.reflect(streams, v)
    expected = mhc_post_torch(*reflected, post, comb)
    torch.testing.assert_close(twins_, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def test_the_fused_kernels_refuse_tensors_that_do_not_fit():
    x, v, mix = there(torch.ones(2, 8), torch.ones(8), torch.ones(2, 4, 4))
    streams = x.unsqueeze(1).repeat(1, 4, 1)
    for args in [(x, x[:1], v), (x, x, v[:4]), (x, x.half(), v), (x, x, v, v[:4])]:
        with pytest.raises(ValueError, match="a kernel needs"):
            KERNELS.reflect_add(*args)
    post = mix[..., :1].contiguous()
    for args in [(x[:1], streams, v, post, mix), (x, streams, v, post, mix.mT)]:
        with pytest.raises(ValueError, match="a kernel needs"):
            KERNELS.reflect_mix(*args)


@pytest.mark.skipif(
    KERNELS.name != "C++", reason="only it has a path for large outputs"
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_reflection_is_the_twins_too(dtype):
    x, v = states(4100, 4096, dtype=dtype), direction(torch.tensor(5), 4096).to(dtype)
    expected = torch.empty_like(x)
    twins.reflect(expected, x, v)
    assert torch.equal(KERNELS.reflect(x, v), expected)
    unaligned = torch.empty(x.numel() + 1, dtype=dtype)[1:].view_as(x)
    assert torch.equal(KERNELS.reflect(x, v, unaligned), expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_twin_rounds_where_the_network_does(dtype):
    x, v = states(500, 576, dtype=dtype), direction(torch.tensor(5), 576).to(dtype)
    ours = torch.empty_like(x)
    twins.reflect(ours, x, v)
    network = x - 2 * (x * v).sum(-1, keepdim=True) * v
    # Only the order of summation may differ, which seldom changes a rounded sum.
    assert (ours == network).all(-1).float().mean() > 0.99
    rounded_once = (x.float() - 2 * (x.float() @ v.float())[:, None] * v.float()).to(
        dtype
    )
    assert (ours == rounded_once).all(-1).float().mean() < 0.1


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(dtype, poison):
    x = states(3, 100, dtype=dtype).to(DEVICE)
    v = direction(torch.tensor(1), 100).to(DEVICE)
    clean = KERNELS.reflect(x, v)
    x[1, 50] = poison
    result = KERNELS.reflect(x, v)
    assert not result[1].isfinite().any()
    assert torch.equal(result[::2], clean[::2])


def test_strided_and_empty_tensors_are_reflected():
    x = states(6, 128, dtype=torch.float32).to(DEVICE)[:, ::2]
    v = direction(torch.tensor(1), 64).to(DEVICE)
    assert torch.equal(KERNELS.reflect(x, v), KERNELS.reflect(x.contiguous(), v))
    assert KERNELS.reflect(x[:0], v).shape == (0, 64)


@pytest.mark.parametrize(
    "span", [Span(0, 9, 0, 9, 0), Span(0, 4, 0, 5, 0), Span(0, 4, 0, 4, -1)]
)
def test_a_span_out_of_bounds_is_refused(span):
    with pytest.raises(ValueError, match="Span"):
        filled(8, [span])


def test_a_vector_of_another_width_is_refused():
    with pytest.raises(ValueError, match="cannot reflect"):
        KERNELS.reflect(torch.ones(2, 8, device=DEVICE), torch.ones(4, device=DEVICE))
