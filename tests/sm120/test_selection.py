"""Which kernels vLLM's own registries choose, and what those kernels then compute."""

import dataclasses
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.sm120 import stand_ins
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.features import Features
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.sm120 import library, selection
from vllm.sm120.checks import compare
from vllm.sm120.experts import Sm120Experts
from vllm.sm120.linear import Sm120BlockKernel, Sm120TensorKernel
from vllm.sm120.selfcheck import Layer

BLOCKWISE = (keys.kFp8Dynamic128Sym, keys.kFp8Static128BlockSym)


def check_that_runs(monkeypatch, script):
    command = Mock(return_value=[sys.executable, "-c", script])
    monkeypatch.setattr(selection, "_check_command", command)
    return command


@pytest.fixture
def config(monkeypatch, samples):
    """The flag is on, and an SM120 card will pass its check."""
    monkeypatch.setattr(selection, "_capability", lambda: (12, 0))
    monkeypatch.setattr(selection, "logger", Mock())
    monkeypatch.setattr(library, "installed", lambda: Path("_sm120.so"))
    monkeypatch.setattr(library, "Library", Mock(stand_ins.TwinLibrary))
    check_that_runs(monkeypatch, "")
    stand_ins.replace_triton(monkeypatch)
    stand_ins.replace_quantizers(monkeypatch)
    selection._load.cache_clear()
    config = VllmConfig(features=Features(enable_sm120_fp8=True))
    with set_current_vllm_config(config):
        yield config
    selection._load.cache_clear()


def linear_kernel(scheme=BLOCKWISE, shape=(576, 256), dtype=torch.bfloat16):
    """None if nothing can run the layer, as may be the case on a CPU."""
    try:
        return registry.init_fp8_linear_kernel(*scheme, dtype, dtype, shape)
    except ValueError as error:
        if "Failed to find a kernel" not in str(error):
            raise


@pytest.fixture
def moe(samples):
    up, down = samples.weights(4, 256, 256), samples.weights(4, 256, 128)
    return up, down, Layer(up, down, 2)


def experts_class(moe, scheme=BLOCKWISE, **changes):
    config = dataclasses.replace(moe[2].experts.moe_config, **changes)
    return oracle.select_fp8_moe_backend(config, *reversed(scheme))[1]


@pytest.mark.parametrize("capability", selection.CAPABILITIES)
def test_a_card_that_passes_gets_our_kernels_after_one_check(
    config, moe, monkeypatch, capability
):
    monkeypatch.setattr(selection, "_capability", lambda: capability)
    command = check_that_runs(monkeypatch, "")
    assert isinstance(linear_kernel(), Sm120BlockKernel)
    assert experts_class(moe) is Sm120Experts
    assert command.call_count == 1
    assert config.compile_factors() != VllmConfig().compile_factors()


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ({"capability": (9, 0)}, "not an SM120 or SM121"),
        ({"capability": (10, 0)}, "not an SM120 or SM121"),
        ({"capability": None}, "not an SM120 or SM121"),
        ({"path": None}, "nvcc 12.9"),
        ({"script": "print('ok   a\\nFAIL dense'); exit(1)"}, "1\n  FAIL dense"),
        ({"script": "raise RuntimeError('illegal access')"}, "illegal access"),
        ({"script": "import time; time.sleep(60)", "timeout": 0.1}, "did not end"),
    ],
)
def test_otherwise_upstreams_stay_and_the_log_says_why(
    config, moe, monkeypatch, setup, reason
):
    capability = setup.get("capability", (12, 0))
    monkeypatch.setattr(selection, "_capability", lambda: capability)
    monkeypatch.setattr(selection, "CHECK_TIMEOUT_SECONDS", setup.get("timeout", 60))
    monkeypatch.setattr(library, "installed", lambda: setup.get("path", "_sm120.so"))
    check_that_runs(monkeypatch, setup.get("script", ""))
    assert not isinstance(linear_kernel(), Sm120BlockKernel)
    assert experts_class(moe) is not Sm120Experts
    [warning] = selection.logger.warning.call_args_list
    assert reason in warning.args[1]
    library.Library.assert_not_called()
    assert "sm120_fp8" not in config.compile_factors()


def test_without_the_flag_nothing_is_checked(config, moe, monkeypatch):
    config.features.enable_sm120_fp8 = False
    command = check_that_runs(monkeypatch, "")
    assert not isinstance(linear_kernel(), Sm120BlockKernel)
    assert experts_class(moe) is not Sm120Experts
    command.assert_not_called()


def test_layers_that_do_not_fit_keep_upstreams(config, moe):
    channels = (keys.kFp8DynamicTokenSym, keys.kFp8StaticChannelSym)
    for change in (
        {"shape": (128, 192)},
        {"dtype": torch.float32},
        {"scheme": channels},
    ):
        kernel = linear_kernel(**change)
        assert not isinstance(kernel, Sm120BlockKernel | Sm120TensorKernel)
    for change in (
        {"intermediate_size": 192, "intermediate_size_per_partition": 192},
        {"has_bias": True},
        {"is_lora_enabled": True},
        {"in_dtype": torch.float32},
        {"scheme": channels},
    ):
        assert experts_class(moe, **change) is not Sm120Experts
    assert selection.logger.info_once.call_count == 8


def layer_with(**tensors):
    layer = torch.nn.Module()
    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_a_ragged_blockwise_layer_matches_its_weights(config, samples, scale_dtype):
    values, scales = samples.weights(576, 256)
    scales = scales.to(scale_dtype)
    layer, kernel = layer_with(weight=values, weight_scale_inv=scales), linear_kernel()
    exact_weights = stand_ins.dequantize(values, scales.float())
    kernel.process_weights_after_loading(layer)
    x, bias = samples.normal(2, 5, 256).bfloat16(), samples.normal(576).bfloat16()
    with torch.compiler.set_stance("force_eager"):
        out = kernel.apply_weights(layer, x, bias)
    seen = stand_ins.dequantize(*stand_ins.quantize(x.flatten(0, 1)), 1)
    assert (out.shape, layer.weight.shape) == ((2, 5, 576), (576, 256))
    name, close = compare("linear", out.flatten(0, 1), seen @ exact_weights.T + bias)
    assert close, name


@pytest.mark.parametrize("key", [keys.kFp8StaticTensorSym, keys.kFp8DynamicTokenSym])
def test_a_ragged_per_tensor_layer_matches_its_weights(config, samples, key):
    kernel = linear_kernel((key, keys.kFp8StaticTensorSym), (100, 256))
    assert isinstance(kernel, Sm120TensorKernel)
    values = samples.weights(100, 256).values
    layer = layer_with(weight=values.clone().T, weight_scale=torch.tensor(0.1))
    if key.scale.static:
        layer.input_scale = torch.tensor(0.02)
    kernel.process_weights_after_loading(layer)
    x, bias = samples.normal(5, 256).bfloat16(), samples.normal(100).bfloat16()
    with torch.compiler.set_stance("force_eager"):
        out = kernel.apply_weights(layer, x, bias)
        seen, scale = kernel.quant_fp8(x, getattr(layer, "input_scale", None))
    exact = (seen.double() * scale) @ values.double().T * 0.1 + bias
    name, close = compare("linear", out, exact)
    assert close, name


def test_scales_spread_over_channels_go_to_upstreams_gemm(config, samples, monkeypatch):
    theirs = Mock(return_value=torch.zeros(5, 128))
    monkeypatch.setattr("vllm._custom_ops.cutlass_scaled_mm", theirs)
    kernel = linear_kernel((keys.kFp8StaticTensorSym,) * 2, (128, 256))
    kernel.apply_scaled_mm(
        A=samples.activations(5, 256).values,
        B=samples.weights(128, 256).values.T,
        out_dtype=torch.bfloat16,
        As=torch.ones(1),
        Bs=(scales := samples.scales(128, 1)),
        bias=None,
        output_shape=[5, 128],
    )
    assert theirs.call_args.kwargs["scale_b"] is scales


def test_weights_that_a_model_hands_to_deep_gemm_get_its_layout(config, monkeypatch):
    deep_gemm = Mock(**{"is_supported.return_value": (True, None)})
    monkeypatch.setattr("vllm.sm120.linear.DeepGemmFp8BlockScaledMMKernel", deep_gemm)
    layer = Mock(is_bmm=True)
    linear_kernel().process_weights_after_loading(layer)
    deep_gemm().process_weights_after_loading.assert_called_once_with(layer)


def test_an_explicit_back_end_wins(config, moe, monkeypatch):
    monkeypatch.setattr(
        registry.TritonFp8BlockScaledMMKernel,
        "is_supported",
        Mock(return_value=(True, None)),
    )
    monkeypatch.setitem(
        registry._POSSIBLE_FP8_BLOCK_KERNELS,
        registry.current_platform._enum,
        [registry.TritonFp8BlockScaledMMKernel],
    )
    assert isinstance(linear_kernel(), Sm120BlockKernel)
    config.kernel_config.linear_backend = "triton"
    assert isinstance(linear_kernel(), registry.TritonFp8BlockScaledMMKernel)
    with pytest.raises(ValueError, match="TRITON"):  # It cannot run on a CPU.
        experts_class(moe, moe_backend="triton")


def gelu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.gelu(gate) * up


@pytest.mark.parametrize("quantized_for_exchange", [False, True])
@pytest.mark.parametrize(
    ("activation", "plain", "top_k"),
    [
        (MoEActivation.SILU, stand_ins.silu_and_mul, 2),
        (MoEActivation.SILU, stand_ins.silu_and_mul, 1),
        (MoEActivation.GELU, gelu_and_mul, 2),
    ],
)
def test_the_experts_run_in_upstreams_modular_kernel(
    config, samples, moe, monkeypatch, activation, plain, top_k, quantized_for_exchange
):
    up, down, layer = moe
    kernel = oracle.make_fp8_moe_kernel(
        layer.quantization,
        layer.experts.moe_config,
        experts_class(moe),
        oracle.Fp8MoeBackend.OOT,
    )
    if quantized_for_exchange:
        monkeypatch.setattr(Sm120Experts, "expects_unquantized_inputs", False)
        monkeypatch.setattr(
            "vllm.model_executor.layers.fused_moe.utils.per_token_group_quant_fp8",
            lambda x, *_, **__: stand_ins.quantize(x),
        )
    x, (weights, ids) = samples.normal(9, 256).bfloat16(), samples.choices(9, 4, top_k)
    on_input = top_k == 1
    out = kernel.apply(x, *layer.weights, weights, ids, activation, 4, None, on_input)
    if on_input:
        x, weights = x * weights, torch.ones_like(weights)
    exact = stand_ins.plain_moe(x, up, down, weights, ids, plain)
    # Two quantisations to E4M3 apart. test_routing.py holds the layer tightly.
    name, close = compare("experts", out, exact, 0.1)
    assert close, name
