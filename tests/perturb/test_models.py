"""Real models, loaded without an engine.

Perturbing one must give what the plain loader makes of a perturbed checkpoint, down to
the copies that a back end packs or derives.
"""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.perturb import checkpoints
from tests.perturb.loaded import Loaded, configure, differing, state
from vllm.config.perturb import PerturbConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.perturb.errors import Refusal
from vllm.perturb.export import checkpoint
from vllm.perturb.ranks import Coverage
from vllm.perturb.weights import placement
from vllm.perturb.weights.layers import same_bits

STEPS = [(3, 0.02), (2**64 - 1, -0.01)]
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("one_rank")


@contextmanager
def left_as_found(loaded):
    before = {name: tensor.clone() for name, tensor in state(loaded.model).items()}
    addresses = [param.data_ptr() for param in loaded.model.parameters()]
    random_state = torch.get_rng_state()
    loaded.call("write", STEPS)
    assert torch.equal(random_state, torch.get_rng_state())
    assert addresses == [param.data_ptr() for param in loaded.model.parameters()]
    yield before
    assert loaded.call("write", []) == [0]
    assert not differing(before, state(loaded.model))


@pytest.mark.parametrize(
    ("family", "skip"),
    [
        ("qwen3_moe", "^$"),
        pytest.param("llama", "^$", marks=slow),
        pytest.param("deepseek_v3", "^$", marks=slow),
        pytest.param("gemma3", "^$", marks=slow),
        pytest.param("granite_hybrid", "A_log", marks=slow),
    ],
)
def test_a_model_moves_as_its_checkpoint_would(tiny_model, tmp_path, family, skip):
    loaded, tensors = Loaded(tiny_model(family)), checkpoints.read(tiny_model(family))
    expected = checkpoints.perturbed(tensors, STEPS, skip)
    assert loaded.coverage.touched == differing(tensors, expected)
    with left_as_found(loaded):
        loaded.assert_holds(expected, tmp_path / "expected")


def test_a_head_stored_twice_moves_once_and_is_exported_twice(tiny_model, tmp_path):
    tensors = checkpoints.read(tiny_model("qwen3"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    folder = checkpoints.rewrite(
        tiny_model("qwen3"), tmp_path / "tied", tensors, tie_word_embeddings=True
    )
    loaded = Loaded(folder, "bfloat16")
    assert loaded.model.lm_head.weight is loaded.model.model.embed_tokens.weight
    loaded.call("write", STEPS)
    checkpoint.write_weights(
        tmp_path, tensors.items(), loaded.call, loaded.coverage, 1 << 20
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = checkpoints.perturbed(tensors, STEPS, dtype=torch.bfloat16)
    expected["lm_head.weight"] = expected["model.embed_tokens.weight"]
    assert not differing(checkpoints.read(tmp_path), expected)


@pytest.mark.parametrize(
    ("block", "scales"),
    [(None, False), (32, False), pytest.param(32, True, marks=slow)],
)
def test_fp8_moves_in_real_units(tiny_model, tmp_path, request, block, scales):
    if block:
        request.getfixturevalue("block_fp8_loads")
    folder = checkpoints.quantise(tiny_model("qwen3"), tmp_path / "fp8", block)
    loaded, tensors = (
        Loaded(folder, "bfloat16", scales=scales),
        checkpoints.read(folder),
    )
    skip = "^$" if scales else "_scale"
    expected = checkpoints.perturbed(tensors, STEPS, skip, block, torch.bfloat16)
    assert len(loaded.coverage.skipped) == (0 if scales else 21)
    with left_as_found(loaded):
        loaded.assert_holds(expected, tmp_path / "expected")

    name = "model.layers.1.mlp.up_proj.weight"
    scale = tensors[name + ("_scale_inv" if block else "_scale")]
    moved = expected[name].float() - tensors[name].float()
    real = moved * checkpoints.spread(scale, moved.shape, block)
    assert real.std() == pytest.approx((0.02**2 + 0.01**2) ** 0.5, rel=0.03)


def test_kv_scales_reach_attention_when_asked(tiny_model, tmp_path):
    folder = checkpoints.quantise(tiny_model("qwen3"), tmp_path / "fp8")
    name = "model.layers.1.self_attn.q_scale"
    tensors = checkpoints.read(folder) | {name: torch.tensor(0.5)}
    folder = checkpoints.rewrite(folder, tmp_path / "kv", tensors)
    loaded = Loaded(folder, "bfloat16", scales=True, include=[name])
    attention = loaded.model.model.layers[1].self_attn.attn
    attention.kv_cache = torch.zeros(2, 3)
    served = {name: tensors[name].to(attention.q_scale.dtype)}
    expected = checkpoints.perturbed(served, STEPS, "^$")[name]
    with left_as_found(loaded):
        assert attention._q_scale_float == attention._q_scale == expected != 0.5
    assert attention._q_scale_float == 0.5


def test_bare_lists_are_rounded_one_by_one_in_packed_layers(tiny_model, tmp_path):
    loaded = Loaded(tiny_model("qwen3_moe"), "bfloat16", include=["*layers.1.*"])
    expected = checkpoints.read(loaded.folder)
    for step in STEPS:
        loaded.call("write", [step])
        loaded.call("store")
        expected = checkpoints.perturbed(
            expected, [step], r"^(?!.*layers\.1\.)", dtype=torch.bfloat16
        )
    loaded.call("write", [])
    loaded.assert_holds(expected, tmp_path / "expected")

    for param in loaded.model.parameters():
        param.data += 1
    with pytest.raises(Refusal, match="updated by other means and then packed"):
        loaded.switcher.store_base()


def test_patterns_can_pick_part_of_a_fused_weight(tiny_model, tmp_path):
    loaded = Loaded(tiny_model("qwen3"), include=["*.[qk]_proj.*"], exclude=["*.q_*"])
    tensors = checkpoints.read(loaded.folder)
    with left_as_found(loaded):
        expected = checkpoints.perturbed(tensors, STEPS, "^(?!.*k_proj)")
        loaded.assert_holds(expected, tmp_path / "expected")
    with pytest.raises(ValueError, match="'k_proj' matches no tensor"):
        Coverage.of(loaded.call("describe"), PerturbConfig(include=["k_proj"]))


def test_randopt_draws_one_randn_for_each_parameter(tiny_model):
    loaded = Loaded(tiny_model("qwen3"), "bfloat16", noise="randopt")
    with left_as_found(loaded) as before:
        loaded.call("write", [(7, -0.01)])
        for name, param in loaded.model.named_parameters():
            noise = torch.randn(param.shape, generator=torch.Generator().manual_seed(7))
            expected = (before[name].float() - 0.01 * noise).bfloat16()
            assert same_bits(param.data, expected), name


@slow
def test_vision_encoders_move_only_when_asked(tiny_model, tmp_path):
    folder = checkpoints.with_its_tower(tiny_model("llava"), tmp_path / "llava")
    tensors = checkpoints.read(folder)
    assert Loaded(folder).coverage.touched == {n for n in tensors if "language" in n}
    loaded = Loaded(folder, visual=True)
    with left_as_found(loaded):
        expected = checkpoints.perturbed(tensors, STEPS)
        loaded.assert_holds(expected, tmp_path / "expected")


def test_packed_integers_are_refused_unless_left_out(tiny_model, tmp_path, monkeypatch):
    class PackedMethod(UnquantizedLinearMethod):
        def create_weights(self, layer, *args, **options):
            super().create_weights(layer, *args, **options)
            layer.weight.requires_grad = False
            layer.weight.data = layer.weight.data.int()

        def process_weights_after_loading(self, layer):
            pass

    target = "vllm.model_executor.layers.linear.UnquantizedLinearMethod"
    monkeypatch.setattr(target, PackedMethod)
    with pytest.raises(ValueError, match=r"_proj.weight is packed as torch.int32"):
        Loaded(tiny_model("qwen3"))
    assert Loaded(tiny_model("qwen3"), exclude=["*_proj.*"]).call("write", STEPS)[0] > 0


@pytest.mark.parametrize(
    "process",
    [
        lambda layer: layer.weight.data.uniform_(),
        lambda layer: setattr(layer.weight, "data", torch.empty(0)),
    ],
    ids=["unrepeatable", "hidden"],
)
def test_a_back_end_that_cannot_be_refreshed_is_refused(
    tiny_model, monkeypatch, process
):
    monkeypatch.setattr(
        UnquantizedLinearMethod,
        "process_weights_after_loading",
        staticmethod(process),
    )
    with pytest.raises(ValueError, match="qkv_proj in a form that cannot be refreshed"):
        Loaded(tiny_model("qwen3"))


def test_a_base_that_does_not_fit_is_refused(tiny_model, monkeypatch):
    size = Path(tiny_model("qwen3"), "model.safetensors").stat().st_size
    monkeypatch.setattr(placement, "get_available_memory", lambda: size // 2)
    with pytest.raises(ValueError, match=r"the base weights need .* the host has"):
        Loaded(tiny_model("qwen3"))


def test_a_gpus_room_is_what_its_memory_budget_leaves(tiny_model, monkeypatch):
    monkeypatch.setattr(placement, "device_memory_info", lambda _: (700, 1000))
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    config = configure(tiny_model("qwen3"))
    config.cache_config.gpu_memory_utilization = None
    config.cache_config.enable_extensible_kv_cache = True
    assert placement.Room.measure(config, torch.device("cuda")).device == 700
    config.cache_config.gpu_memory_utilization = 0.5
    assert placement.Room.measure(config, torch.device("cuda")).device == 200


def test_a_loader_without_checkpoint_names_is_refused(tiny_model):
    with pytest.raises(ValueError, match="does not work with --load-format dummy"):
        Loaded(tiny_model("qwen3"), flags={"load_format": "dummy"})
