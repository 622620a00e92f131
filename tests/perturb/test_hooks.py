"""Members in single layers of real models.

`test_triton.py` runs this file again under Triton's interpreter. The experts are then
upstream's Triton ones, as on a GPU.
"""

import os
from dataclasses import replace

import pytest
import torch

from tests.perturb import checkpoints, low_rank, triton_experts
from tests.perturb.loaded import Loaded
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.request import LoRARequest
from vllm.perturb.errors import Refusal
from vllm.perturb.members.manager import MemberManager
from vllm.v1.worker import workspace

pytestmark = pytest.mark.usefixtures("one_rank")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TERMS = [
    {"seed": 5, "sigma": 0.01, "rank": 2},
    None,
    {"seed": 6, "sigma": 0.02, "rank": 2},
]
INPUTS = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))


def with_members(folder, dtype="float32", **flags):
    loaded = Loaded(folder, dtype, flags, members=2, rank=2)
    with set_current_vllm_config(loaded.config):
        return loaded, MemberManager(loaded.model, loaded.config)


def activate(manager, terms):
    """A token for each of `terms`, of which None is the base."""
    ids = [term["seed"] if term else 0 for term in terms]
    requests = {
        LoRARequest(str(t), t["seed"], f"seed={t['seed']},sigma={t['sigma']}")
        for t in terms
        if t
    }
    manager.begin_step(requests, ids)


@pytest.fixture
def experts_run(monkeypatch):
    workspace.init_workspace_manager(torch.device("cpu"))
    if IS_INTERPRETED:
        triton_experts.install(monkeypatch.setattr)
    yield
    workspace.reset_workspace_manager()


def test_each_token_meets_its_members_experts(tiny_model, experts_run):
    loaded, manager = with_members(tiny_model("qwen3_moe"))
    tensors, block = checkpoints.read(loaded.folder), loaded.model.model.layers[1].mlp
    tensors = {
        n.partition(".mlp.")[2]: (n, t) for n, t in tensors.items() if "layers.1." in n
    }

    def expected(x, term, limit):
        def weight(key):
            name, tensor = tensors[key]
            return low_rank.merged({name: tensor}, [term] if term else [])[name]

        gates, chosen = (weight("gate.weight") @ x).softmax(-1).topk(2)
        if loaded.config.model_config.hf_config.norm_topk_prob:
            gates = gates / gates.sum()
        total = 0
        for gate, expert in zip(gates, chosen.tolist(), strict=True):
            a, b, c = (
                weight(f"experts.{expert}.{k}_proj.weight")
                for k in ("gate", "up", "down")
            )
            inner = torch.nn.functional.silu((a @ x).clamp(max=limit))
            total += gate * (c @ (inner * (b @ x).clamp(-limit, limit)))
        return total

    def assert_right(terms, limit=torch.inf):
        activate(manager, terms)
        with set_forward_context(None, loaded.config, num_tokens=3), torch.no_grad():
            ours = block(INPUTS.clone())
        wanted = torch.stack(list(map(expected, INPUTS, terms, [limit] * 3)))
        torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=0)

    assert_right(TERMS)
    assert_right([None] * 3)
    # FP8 experts do this when their weights are updated by other means.
    layer = block.experts.routed_experts
    with set_current_vllm_config(loaded.config):
        layer.quant_method._init_moe_kernel(layer)
    loaded.call("rehook_members")
    assert_right(TERMS[::-1])
    if not IS_INTERPRETED:  # GLM clamps, which upstream does only in a CUDA kernel.
        experts = layer.quant_method.moe_kernel.fused_experts
        experts.activation_config = replace(experts.activation_config, clamp_limit=0.5)
        assert_right(TERMS, 0.5)


def test_over_fp8_the_noise_is_in_real_units_and_is_not_quantised(tiny_model, tmp_path):
    folder = checkpoints.quantise(tiny_model("qwen3"), tmp_path / "fp8")
    loaded, manager = with_members(folder, "bfloat16")
    layer, x = loaded.model.model.layers[1].self_attn.qkv_proj, INPUTS.bfloat16()
    assert layer.weight.dtype == checkpoints.FP8
    base = layer(x)[0]
    activate(manager, TERMS)
    for ours, plain, row, term in zip(layer(x)[0], base, x, TERMS, strict=True):
        noise = torch.cat(
            [
                low_rank.noise(name, (height, 256), [term] if term else [])
                for key, height in [("q", 128), ("k", 64), ("v", 64)]
                for name in [f"model.layers.1.self_attn.{key}_proj.weight"]
            ]
        )
        wanted = plain.double() + noise @ row.double()
        # It is one of the sum's two neighbours in bfloat16.
        step = 2.0 ** (wanted.abs().log2().floor() - 7)
        assert ((ours - wanted).abs() <= step + 1e-6).all()


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ({}, torch.float32),
        ({"enable_replay": True}, torch.bfloat16),
        ({"hf_overrides": {"head_dtype": "model"}}, torch.bfloat16),
    ],
)
def test_logits_are_float32_unless_they_vote_or_the_user_chose(
    tiny_model, flags, dtype
):
    model = with_members(tiny_model("qwen3"), "bfloat16", **flags)[0].model
    logits = model.compute_logits(x := INPUTS.bfloat16())
    exact = x.double() @ model.lm_head.weight.double().t()
    torch.testing.assert_close(logits, exact[:, : logits.shape[1]].to(dtype))


def test_what_members_cannot_follow_is_refused(tiny_model):
    loaded, _ = with_members(tiny_model("qwen3"))
    layer = loaded.model.model.layers[0].self_attn.qkv_proj
    layer(INPUTS)
    with pytest.raises(Refusal, match=r"o_proj.*reads it without its layer"):
        loaded.call("check_members")
    with pytest.raises(Exception, match="several rows for each token"):
        layer(INPUTS.expand(2, 3, 256))
