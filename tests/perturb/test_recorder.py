"""However a loader cuts and moves a tensor, its noise follows its checkpoint index."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.perturb import checkpoints
from vllm.config.perturb import PerturbConfig
from vllm.perturb.errors import Refusal
from vllm.perturb.kernels import Kernel
from vllm.perturb.kernels.blocks import Noise
from vllm.perturb.weights.layers import same_bits
from vllm.perturb.weights.pieces import make_layout
from vllm.perturb.weights.placement import Placement, Room
from vllm.perturb.weights.recorder import Recorder
from vllm.perturb.weights.selection import is_selected

CPU = torch.device("cpu")
STEPS = [(9, 0.05)]
MOVES = {
    "shard rows": lambda x: x.narrow(0, len(x) // 2, len(x) - len(x) // 2),
    "shard columns": lambda x: x[..., x.shape[-1] // 3 :],
    "transpose": lambda x: x.transpose(0, -1),
    "expert": lambda x: x[-1] if x.dim() > 2 else x,
    "contiguous": lambda x: x.contiguous(),
    "cast": lambda x: x.double(),
}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def record(tensors, load):
    with Recorder() as recorder:
        weight = load(dict(recorder.watch(tensors.items())))
    return weight, recorder.pieces_of(weight), recorder.scales


def assert_noise_follows(tensors, load, **options):
    weight, pieces, scales = record(tensors, load)
    layout = make_layout(weight, pieces, scales)
    Kernel.for_device(CPU)(weight, weight, layout, Noise(STEPS, CPU))
    assert same_bits(weight, load(checkpoints.perturbed(tensors, STEPS, **options)))


def fused(*parts, dtype=torch.float32):
    """Copies the parts one below the other, above a row of padding."""
    rows = sum(map(len, parts))
    weight = torch.empty(rows + 1, *parts[0].shape[1:], dtype=dtype)
    for part, place in zip(
        parts, weight[:rows].split([len(p) for p in parts]), strict=True
    ):
        place.copy_(part)
    weight[rows:].fill_(0)
    return weight


@settings(max_examples=60)
@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=4),
    moves=st.lists(st.sampled_from(sorted(MOVES)), max_size=5),
)
def test_any_chain_of_views_and_copies_is_followed(shape, moves):
    def load(tensors):
        parts = list(tensors.values())
        for move in moves:
            parts = [MOVES[move](part) for part in parts]
        return fused(*parts)

    # Both lie in one buffer, as some loaders have it.
    first, second = random(2, *shape)
    assert_noise_follows({"a": first, "b": second}, load)


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.view(2, 4, 2, 6).transpose(1, 2).reshape(16, 6)[8:],
        lambda x: x[:, ::2],
    ],
    ids=["rotary permutation", "interleaved"],
)
def test_reordered_elements_are_followed(move):
    assert_noise_follows({"w": random(16, 6)}, lambda t: fused(move(t["w"])))


@pytest.mark.parametrize(
    "load",
    [
        lambda x: fused(x + 1),
        lambda x: fused(x.clone().add_(1)),
        lambda x: fused(x).mul_(2),
        lambda x: (weight := fused(x)).copy_(-weight.exp()),
        lambda x: fused(x[:1].expand(4, 4)),
    ],
)
def test_computed_weights_are_not_taken_for_copies(load):
    assert record({"w": random(4, 4)}, lambda t: load(t["w"]))[1] == []


@pytest.mark.parametrize("block", [None, 4, 16])
@pytest.mark.parametrize("move", ["shard rows", "shard columns", "transpose"])
def test_fp8_shards_find_their_scales(block, move):
    tensors = {}
    for name, weight in {
        "a.weight": random(22, 38),
        "b.weight": 9 * random(22, 38),
    }.items():
        scale_name = name + ("_scale_inv" if block else "_scale")
        tensors[name], tensors[scale_name] = checkpoints.to_fp8(weight, block)

    def load(found):
        parts = (MOVES[move](found[name]) for name in ("a.weight", "b.weight"))
        return fused(*parts, dtype=checkpoints.FP8)

    assert_noise_follows(tensors, load, block=block)


def test_stacked_fp8_experts_find_their_scales():
    weights, scales = zip(
        *(checkpoints.to_fp8(e, 4) for e in random(3, 10, 12)), strict=True
    )
    tensors = {"w": torch.stack(weights), "w_scale_inv": torch.stack(scales)}
    assert_noise_follows(
        tensors, lambda t: fused(t["w"][1:, 5:], dtype=checkpoints.FP8), block=4
    )


def test_fp8_without_a_scale_is_refused():
    tensors = {"w": random(4, 4).to(checkpoints.FP8)}
    with pytest.raises(Refusal, match="has no scale"):
        make_layout(*record(tensors, lambda t: fused(t["w"], dtype=checkpoints.FP8)))


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", "scales"),
        ("model.layers.0.mlp.up_proj.weight_scale_inv", "scales"),
        ("model.layers.0.mlp.up_proj.input_scale", "scales"),
        ("model.layers.0.mlp.up_proj.act_scale", "scales"),
        ("layers.0.attn.wo.scale", "scales"),
        ("model.layers.0.self_attn.k_scale", "scales"),
        ("model.layers.0.self_attn.v_proj.v_scale", "scales"),
        ("model.visual.blocks.0.attn.qkv.weight", "visual"),
        ("vision_tower.embeddings.class_embedding", "visual"),
        ("model.layers.0.layer_scale", None),
        ("model.layers.0.input_layernorm.weight", None),
    ],
)
def test_scales_and_vision_need_their_switch(name, needs):
    for switch in ("scales", "visual"):
        config = PerturbConfig(**{switch: True})
        assert is_selected(config, name) == (needs in (None, switch))


def test_the_base_goes_where_it_fits():
    gpu, room = torch.device("cuda"), Room(host=100, device=60, kv_cache=20)
    assert Placement.choose("auto", 40, room, gpu).device == gpu
    assert Placement.choose("auto", 41, room, gpu).device == CPU
    assert Placement.choose("device", 60, room, gpu).device == gpu
    assert Placement.choose("host", 1, room, gpu).device == CPU
    with pytest.raises(Refusal, match="the device has"):
        Placement.choose("device", 61, room, gpu)
    with pytest.raises(Refusal, match="the host has"):
        Placement.choose("auto", 101, room, gpu)
