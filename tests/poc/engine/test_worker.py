"""The worker, on models of shapes that the CPU flavour cannot serve."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.probe import Tally
from tests.support import oracle
from vllm.config.poc import PocConfig
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.poc.engine.worker import PocWorker
from vllm.poc.service.manager import Challenge

HIDDEN, VOCAB = 16, 1000


class Layer(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


class Model(nn.Module):
    def __init__(self, wrap=lambda x: x, skip=0, reads_ids=False):
        super().__init__()
        self.layers = nn.ModuleList([PPMissingLayer(), Layer(wrap)])
        self.skip = skip
        self.requires_raw_input_tokens = reads_ids

    def forward(self, input_ids, inputs_embeds):
        self.seen = input_ids, inputs_embeds
        return [layer(inputs_embeds) for layer in self.layers[1 + self.skip :]]


def run(model, num_layers=2):
    """Nonce 5's last two positions and nonce 6's first three, padded to six rows."""
    config = SimpleNamespace(
        dtype=torch.float32,
        get_hidden_size=lambda: HIDDEN,
        get_total_num_hidden_layers=lambda: num_layers,
    )
    worker = PocWorker(
        SimpleNamespace(
            model=model,
            model_config=config,
            vllm_config=SimpleNamespace(poc_config=PocConfig()),
            device=torch.device("cpu"),
            is_first_pp_rank=True,
            vocab_size=VOCAB,
        )
    )
    challenge = Challenge("b", "k", 4, 12)
    worker.begin_step(
        SimpleNamespace(poc={n: challenge.request(n, int(n)).poc for n in "65"})
    )
    batch = SimpleNamespace(
        req_ids=["5", "6"],
        num_reqs=2,
        num_tokens=5,
        prefill_len_np=np.array([4, 4]),
        logits_indices=torch.tensor([1, 4]),
        num_tokens_after_padding=6,
        num_computed_tokens_np=np.array([2, 0]),
        num_scheduled_tokens=np.array([2, 3]),
        query_start_loc_np=np.array([0, 2, 5]),
        positions=torch.tensor([2, 3, 0, 1, 2, 0]),
        input_ids=torch.zeros(6, dtype=torch.int32),
    )
    with override_forward_context(ForwardContext({}, {}, {})):
        outputs = worker.forward({"input_ids": batch.input_ids}, batch)
    _, num_sampled, _ = worker.sample(model.seen[1], batch)
    return outputs, num_sampled


def test_a_model_that_reads_token_ids_gets_the_seeded_ones():
    model = Model(reads_ids=True)
    run(model)
    ids = [
        oracle.mix(range(4), oracle.seed(f"b_k_nonce{n}_input_ids")) % VOCAB
        for n in (5, 6)
    ]
    assert model.seen[0].tolist() == [*ids[0][2:], *ids[1][:3], 0]


def test_inputs_follow_positions_and_padding_is_zero():
    model = Model()
    run(model)
    x = [
        oracle.inputs(f"b_k_nonce{n}", 4 * HIDDEN, False).reshape(4, -1) for n in (5, 6)
    ]
    assert model.seen[0] is None
    assert np.allclose(model.seen[1], [*x[0][2:], *x[1][:3], np.zeros(HIDDEN)], 0, 2e-6)


def test_a_tuples_first_two_members_are_reflected_by_the_global_layer_index():
    model = Model(lambda x: (x, x.expand(3, -1, -1), x))
    [(hidden, streams, rest)], _ = run(model)
    expected = oracle.reflect(model.seen[1], "b_layer_1_householder")
    torch.testing.assert_close(hidden, expected)
    torch.testing.assert_close(streams, expected.expand(3, -1, -1))
    assert rest is model.seen[1]
    assert not model.layers[1]._forward_hooks


def test_a_step_never_reads_a_tensor_back_and_ends_only_whole_nonces():
    tally = Tally()
    with tally.counting():
        _, num_sampled = run(Model(reads_ids=True))
        assert tally.counts["reads"] == 0
        assert num_sampled.tolist() == [1, 0]
        assert tally.counts["reads"] == 1


def test_a_model_that_poc_cannot_follow_is_refused():
    with pytest.raises(ValueError, match="one list of 3 decoder layers"):
        run(Model(), num_layers=3)
    with pytest.raises(TypeError, match="returns dict"):
        run(Model(lambda x: {"hidden": x}))
    with pytest.raises(RuntimeError, match="did not call each"):
        run(Model(skip=1))
