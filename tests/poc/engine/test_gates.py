"""Gates of kinds that the CPU flavour cannot serve."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models import utils
from vllm.model_executor.models.transformers.moe import _hf_topk_router
from vllm.poc.engine.gates import Gates, MissedGateError
from vllm.poc.kernels import TWINS

HASHES = torch.tensor([[4], [7], [9]])


def layer(by_token=False, fused=False, sequence_parallel=False, function=None):
    experts = MoERunner.__new__(MoERunner)
    nn.Module.__init__(experts)
    experts.moe_config = SimpleNamespace(
        experts_per_token=2,
        has_hash_routing=by_token,
        is_sequence_parallel=sequence_parallel,
    )
    experts.router = SimpleNamespace(custom_routing_function=function)
    experts.gate, experts._fse_fuse_gate = nn.Linear(1, 4), fused
    return nn.ModuleDict({"experts": experts})


@pytest.fixture(autouse=True)
def in_a_step():
    with override_forward_context(ForwardContext({}, {}, {})):
        yield


def gates_of(*layers):
    return Gates(layers)


def test_gates_that_route_by_token_id_are_left_alone_and_not_counted():
    by_token, seeded = layer(by_token=True), layer()
    gates = gates_of(by_token, seeded)
    with gates.applied(HASHES, TWINS):
        assert by_token.experts.poc_route is None
        logits = seeded.experts.poc_route(torch.zeros(3, 4))
    assert (len(gates), gates.obstacle) == (1, "")
    assert logits.topk(2).indices.tolist() == [[0, 1], [3, 0], [1, 2]]
    assert seeded.experts.poc_route is None


def test_the_prefill_scheme_keeps_the_models_logits():
    only, own = layer(), torch.ones(3, 4)
    with gates_of(only).applied(None, TWINS):
        assert only.experts.poc_route(own) is own


def test_a_fused_shared_experts_gate_keeps_its_column():
    only = layer(fused=True)
    with gates_of(only).applied(HASHES, TWINS):
        logits = only.experts.poc_route(torch.full((3, 5), 0.5))
    assert logits[1].tolist() == [101, -10_000, -10_000, 102, 0.5]


def test_a_sequence_parallel_rank_gets_its_own_tokens_logits(monkeypatch):
    monkeypatch.setattr(utils, "get_tensor_model_parallel_world_size", lambda: 2)
    monkeypatch.setattr(utils, "get_tensor_model_parallel_rank", lambda: 1)
    only = layer(sequence_parallel=True)
    with gates_of(only).applied(HASHES, TWINS):
        assert only.experts.poc_route(torch.zeros(2, 4))[0].argmax() == 9 % 4


def test_experts_without_a_gate_that_we_can_reach_are_an_obstacle():
    foreign = nn.ModuleDict({"experts": nn.Linear(1, 1)})
    assert "gate of Linear is not found" in gates_of(layer(), foreign).obstacle
    unfused = layer(function=partial(_hf_topk_router, gate=None))
    assert "routed outside" in gates_of(unfused).obstacle
    with pytest.raises(MissedGateError), gates_of(layer()).applied(HASHES, TWINS):
        pass
    sharded = layer()
    with pytest.raises(MissedGateError), gates_of(sharded).applied(HASHES, TWINS):
        sharded.experts.poc_route(torch.zeros(2, 4))
