"""The ops' checks and marshalling, with the twin behind the C entry point."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sm120.stand_ins import TwinLibrary, dequantize
from vllm.sm120 import ops
from vllm.sm120.checks import Samples, compare


@settings(max_examples=40)
@given(
    st.integers(1, 70),
    st.integers(1, 300),
    st.integers(1, 3),
    st.sampled_from(ops.OUT_DTYPES),
    st.sampled_from(["column-major", "row-major", "token", "tensor"]),
)
def test_any_shape_and_scaling_matches_dequantised_operands(m, n, depth, dtype, kind):
    ops.implement(TwinLibrary().launch, "cpu")
    samples = Samples(torch.device("cpu"))
    a, b = samples.activations(m, 128 * depth), samples.weights(n, 128 * depth)
    a_scales, b_scales = {
        "column-major": (a.scales, b.scales.T.contiguous().T),
        "row-major": (a.scales.contiguous(), b.scales),
        "token": (a.scales[:, :1], b.scales[0, :1]),
        "tensor": (a.scales[0, 0], b.scales[:1, :1]),
    }[kind]
    out = ops.scaled_mm(a.values, b.values, a_scales, b_scales, dtype)
    exact = (
        dequantize(a.values, a_scales.expand_as(a.scales), 1)
        @ dequantize(b.values, b_scales.expand_as(b.scales)).T
    )
    assert out.is_contiguous()
    torch.testing.assert_close(out, exact.to(dtype), atol=1e-5, rtol=2**-7)


def test_each_group_goes_through_its_own_weights(samples):
    a, b = samples.activations(9, 256), samples.weights(3, 130, 256)
    out = torch.ones(9, 130, dtype=torch.float16)
    offsets = torch.tensor([0, 2, 2, 8], dtype=torch.int32)
    ops.grouped_scaled_mm(out, a.values, b.values, a.scales, b.scales, offsets, 3)
    x, w = dequantize(*a, 1), dequantize(*b)
    exact = torch.cat([x[:2] @ w[0].T, x[2:8] @ w[2].T, torch.ones(1, 130)])
    name, close = compare("grouped", out, exact)
    assert close, name


def test_the_tile_follows_the_batch_and_an_empty_one_launches_nothing(
    samples, twin_library
):
    b = samples.weights(8, 128)
    for m in (0, 64, 65, 256, 257):
        a = samples.activations(m, 128)
        out = ops.scaled_mm(a.values, b.values, a.scales, b.scales, torch.half)
        assert out.shape == (m, 8)
    tiles = [(m, tile) for _, m, tile in twin_library.launches]
    assert tiles == [(64, 32), (65, 64), (256, 64), (257, 128)]


def fp8(*shape):
    return torch.zeros(shape, dtype=ops.FP8)


def grouped_arguments():
    return {
        "out": torch.zeros(4, 130, dtype=torch.bfloat16),
        "a": fp8(4, 256),
        "b": fp8(3, 130, 256),
        "a_scales": torch.ones(4, 2),
        "b_scales": torch.ones(3, 2, 2),
        "offsets": torch.tensor([0, 1, 1, 4], dtype=torch.int32),
        "rows_per_group": 1,
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(4, 256)}, "operands must be"),
        ({"a": fp8(4, 128)}, "cannot multiply"),
        ({"b": fp8(130, 256)}, "cannot multiply"),
        ({"a": fp8(4, 192), "b": fp8(3, 130, 192)}, "multiple of 128"),
        ({"a": fp8(256, 4).T}, "a must be row-major"),
        ({"a": fp8(1, 256).expand(4, 256)}, "a must be row-major"),
        ({"a": fp8(4, 264)[:, :256]}, "rows of a must be 16-byte aligned"),
        ({"a": fp8(4, 272)[:, 8:264]}, "rows of a must be 16-byte aligned"),
        ({"b": fp8(3, 256, 130).mT}, "b must be contiguous"),
        ({"out": torch.zeros(4, 130)}, "bfloat16 or float16"),
        ({"out": torch.zeros(5, 130).half()}, "out must be"),
        ({"out": torch.zeros(4, 131).half()[:, :130]}, "4-byte aligned"),
        ({"a_scales": torch.ones(4, 2).half()}, "a_scales must be float32"),
        ({"a_scales": torch.ones(2)}, r"a_scales must have shape \(4, 2\)"),
        ({"b_scales": torch.ones(3, 130, 2)}, "b_scales must have shape"),
        ({"offsets": torch.tensor([0, 1, 1, 4])}, "4 values of int32"),
        ({"offsets": torch.zeros(8, dtype=torch.int32)[::2]}, "must be contiguous"),
    ],
)
def test_bad_operands_are_named_and_never_launched(twin_library, change, message):
    with pytest.raises(ValueError, match=message):
        ops.grouped_scaled_mm(**grouped_arguments() | change)
    assert not twin_library.launches


def test_the_fakes_describe_the_ops(samples):
    a, b = samples.activations(5, 256), samples.weights(131, 256)
    dense = (a.values, b.values, a.scales, b.scales, torch.bfloat16)
    for op, arguments in (
        (ops.scaled_mm, dense),
        (ops.grouped_scaled_mm, tuple(grouped_arguments().values())),
    ):
        results = torch.library.opcheck(op, arguments, test_utils="test_faketensor")
        assert results == {"test_faketensor": "SUCCESS"}


def test_one_traced_graph_serves_every_batch(samples):
    graphs, b = [], samples.weights(576, 256)

    def multiply(values, scales):
        return ops.scaled_mm(values, b.values, scales, b.scales, torch.half) + 1

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(multiply, backend=backend, fullgraph=True, dynamic=True)
    for m in (7, 100, 300):
        a = samples.activations(m, 256)
        assert compiled(*a).equal(multiply(*a))
    assert len(graphs) == 1
