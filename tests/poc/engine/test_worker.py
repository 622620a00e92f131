"""The worker, on models of shapes that the CPU flavour cannot serve."""

from functools import partial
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
from vllm.poc.service.workloads import DecodeWorkload, Workload

HIDDEN, VOCAB = 16, 1000
PREFILL = Workload("b", "k", 4, 12)
# Positions 2 and 3 are steps 1 and 2.
DECODE = DecodeWorkload("b", "k", 2, 12, max_tokens=2)


@pytest.fixture(autouse=True)
def one_stage(monkeypatch):
    group = SimpleNamespace(rank_in_group=0, all_gather=lambda x, dim: x)
    monkeypatch.setattr("vllm.poc.engine.worker.get_tp_group", lambda: group)
    monkeypatch.setattr("vllm.poc.engine.worker.get_pp_group", lambda: group)


class Layer(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


class Model(nn.Module):
    def __init__(self, wrap=lambda x: x, calls=1, reads_ids=False):
        super().__init__()
        self.layers = nn.ModuleList([PPMissingLayer(), Layer(wrap)])
        self.calls = calls
        self.requires_raw_input_tokens = reads_ids

    def forward(self, input_ids, inputs_embeds):
        self.seen = input_ids, inputs_embeds
        return [self.layers[1](inputs_embeds) for _ in range(self.calls)]


def run(model, num_layers=2, workload=PREFILL, hidden_size=HIDDEN):
    """Nonce 5's last two positions and nonce 6's first three, padded to six rows."""
    config = SimpleNamespace(
        dtype=torch.float32,
        max_model_len=64,
        get_hidden_size=lambda: hidden_size,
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
            max_num_reqs=2,
        )
    )
    worker.begin_step(
        SimpleNamespace(
            poc={n: workload.request(n, int(n)).poc for n in "65"},
            num_scheduled_tokens={"5": 2, "6": 3},
            total_num_scheduled_tokens=5,
        )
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
        input_ids=torch.tensor([7, 11, 0, 0, 3, 0], dtype=torch.int32),
        idx_mapping=torch.tensor([1, 0]),
        idx_mapping_np=np.array([1, 0]),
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


def test_decode_rows_follow_from_the_points_with_nothing_read_back():
    model, tally = Model(reads_ids=True), Tally()
    with tally.counting():
        run(model, workload=DECODE, hidden_size=256)
        assert tally.counts["reads"] == 0
    ids, embeddings = model.seen
    for row, nonce, point, step in [(0, 5, 7, 1), (1, 5, 11, 2), (4, 6, 3, 1)]:
        seeded = partial(
            oracle.step_seed, oracle.seed(f"b_k_nonce{nonce}"), point, step
        )
        assert ids[row] == oracle.mix([0], seeded(0x57))[0] % VOCAB
        assert np.allclose(embeddings[row], oracle.normal(seeded(0x0D), 256), 0, 2e-6)
    prompt = oracle.inputs("b_k_nonce6", 2 * 256, False).reshape(2, -1)
    assert np.allclose(embeddings[2:4], prompt, 0, 2e-6)


def test_a_model_that_poc_cannot_follow_is_refused():
    with pytest.raises(ValueError, match="one list of 3 decoder layers"):
        run(Model(), num_layers=3)
    with pytest.raises(TypeError, match="returns dict"):
        run(Model(lambda x: {"hidden": x}))
    for calls in (0, 2):
        with pytest.raises(RuntimeError, match="did not call each"):
            run(Model(calls=calls))


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("KimiLinearForCausalLM", {}, "final norm"),
        ("Engram", {"token_lookback_depth": 2}, "earlier tokens"),
        ("Replay", {"decoder_replay_layers": object()}, "no-swa-bounded-replay"),
    ],
)
def test_a_model_whose_results_could_be_wrong_is_refused(name, fields, cause):
    model = Model()
    model.inner = type(name, (nn.Module,), fields)()
    with pytest.raises(ValueError, match=cause):
        run(model)


def test_two_lists_of_the_same_layers_are_one():
    model = Model()
    model.active_layers = model.layers[:]
    model.layers[1].halves = nn.ModuleList([Layer(None), Layer(None)])
    run(model)
    model.other_layers = nn.ModuleList([Layer(None), Layer(None)])
    with pytest.raises(ValueError, match="one list of 2 decoder layers"):
        run(model)


class Wrapper(nn.Module):
    """Like GLM: its layers lie deeper, and it has a quicker pass that skips them."""

    def __init__(self):
        super().__init__()
        self.language_model, self.specialized_decode = Model(), "skips the layers"

    def forward(self, **inputs):
        assert self.specialized_decode is None
        outputs = self.language_model(**inputs)
        self.seen = self.language_model.seen
        return outputs


@pytest.mark.parametrize("workload", [PREFILL, DECODE], ids=["prefill", "decode"])
def test_a_wrapper_is_reflected_in_the_decode_scheme_only(workload):
    model = Wrapper()
    [output], _ = run(model, workload=workload, hidden_size=256)
    expected = model.seen[1]
    if workload is DECODE:
        expected = oracle.reflect(expected, "b_layer_1_householder")
    torch.testing.assert_close(output, expected)
    assert model.specialized_decode
