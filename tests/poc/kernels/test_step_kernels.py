"""A step's tables and fused kernels, against the same step in plain torch.

On a GPU or under TRITON_INTERPRET=1 the kernels are Triton's, and otherwise the twins.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.poc.kernels.plain_step import DecodeStep
from tests.poc.kernels.test_against_twins import DEVICE, DTYPES, KERNELS, states
from tests.support import oracle
from vllm.poc import chain, seeds
from vllm.poc.engine.slots import Slots
from vllm.poc.engine.step import Inputs, Step
from vllm.poc.kernels import twins
from vllm.poc.tables import KEEP_LOGITS
from vllm.v1.nonce import ChainParams, NonceParams

NUM_SLOTS, NUM_STEPS, NUM_GATES, VOCAB = 5, 5, 3, 129_280
CODEBOOK = chain.load_codebook().to(DEVICE)


def upload(data):
    return torch.tensor(np.asarray(data), device=DEVICE)


def random_step(rng):
    """Miners and validators at any stage of their chains, in shuffled slots."""
    nonces, starts, counts = [], [], []
    for _ in range(3):
        seq_len, max_tokens = rng.randint(1, 3), rng.randrange(NUM_STEPS)
        claimed = bytes(rng.choices(range(16), k=max_tokens + 1))
        params = ChainParams(
            max_tokens, [rng.randbytes(4 * NUM_GATES)], rng.choice([b"", claimed])
        )
        base, token, pick = (rng.getrandbits(32) for _ in range(3))
        nonces.append(NonceParams("b", seq_len, [base], token, pick, [], params))
        starts.append(rng.randrange(seq_len + max_tokens))
        counts.append(rng.randint(1, seq_len + max_tokens - starts[-1]))
    slots, size = rng.sample(range(NUM_SLOTS), 3), sum(counts) + rng.randint(0, 2)
    return nonces, SimpleNamespace(
        idx_mapping_np=np.array(slots),
        idx_mapping=upload(slots),
        num_computed_tokens_np=np.array(starts),
        num_scheduled_tokens=np.array(counts),
        query_start_loc_np=np.cumsum([0, *counts]),
        num_tokens_after_padding=size,
        input_ids=upload(rng.choices(range(16), k=size)).int(),
    )


def planned(nonces, batch):
    slots = Slots(NUM_SLOTS, NUM_STEPS, NUM_GATES, 0, upload)
    slots.admit(dict(zip(batch.idx_mapping_np.tolist(), nonces, strict=True)))
    return Step(slots, batch, KERNELS), slots


def fed(step, size, width, dtype):
    inputs = Inputs(
        torch.full((size, width), 9, dtype=dtype, device=DEVICE),
        torch.full((size,), 9, dtype=torch.int32, device=DEVICE),
        torch.full((size, NUM_GATES), 9, device=DEVICE),
    )
    step.feed(inputs, VOCAB)
    return inputs


@pytest.mark.parametrize("seed", range(6))
def test_any_decode_step_is_the_plain_one(seed):
    nonces, batch = random_step(random.Random(seed))
    width, dtype = [256, 301, 1100][seed % 3], DTYPES[seed // 2]
    size, num_real = batch.num_tokens_after_padding, batch.query_start_loc_np[-1]
    (step, slots), plain = planned(nonces, batch), DecodeStep(nonces, batch, upload)

    ours = fed(step, size, width, dtype)
    embeddings, token_ids = ours.embeddings.clone(), ours.token_ids.clone()
    plain.fill_inputs(embeddings, KERNELS)
    plain.fill_token_ids(token_ids, VOCAB)
    assert ours.embeddings.equal(embeddings)
    assert ours.token_ids.equal(token_ids)
    assert ours.routes[:num_real].equal(plain.route_hashes(0)[:num_real])
    assert (ours.embeddings != 9).all()
    assert not ours.embeddings[num_real:].any()

    hidden = states(size, width, dtype=dtype).to(DEVICE)
    margins = torch.zeros_like(slots.margins)
    points, sent = step.points(hidden, CODEBOOK)
    plain_points, plain_sent = plain.sample(hidden, CODEBOOK, margins)
    assert points.equal(plain_points)
    torch.testing.assert_close(slots.margins, margins, atol=1e-6, rtol=0)
    torch.testing.assert_close(sent, plain_sent, atol=1e-6, rtol=0)
    # A validator counts the steps whose margin is not exactly 0.
    assert (slots.margins == 0).equal(margins == 0)


def test_the_prefill_scheme_seeds_ids_by_position_and_no_gate():
    _, batch = random_step(random.Random(1))
    step, _ = planned([NonceParams("b", 9, [1], 77, 0, [0])] * 3, batch)
    ours = fed(step, batch.num_tokens_after_padding, 8, torch.float32)
    start, count = batch.num_computed_tokens_np[0], batch.num_scheduled_tokens[0]
    expected = oracle.mix(range(start, start + count), 77) % VOCAB
    assert ours.token_ids[:count].tolist() == expected.tolist()
    assert (ours.routes == KEEP_LOGITS).all()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_state_that_is_not_finite_gives_no_point_and_no_margin(bad):
    hidden = states(2, 256, dtype=torch.float32).to(DEVICE)
    hidden[:, 7] = bad
    margins = torch.zeros(2, 1, device=DEVICE)
    scored = upload([[0, 0, 0, -1], [1, 1, 0, 5]]).int()
    table = upload(np.zeros((2, 4), np.int64))
    points = KERNELS.score(margins, hidden, scored, scored[0], table, CODEBOOK)
    assert points.tolist() == [chain.NOT_FINITE, 5]
    assert margins.isnan().all()
    assert KERNELS.project(hidden[:, :64], table.repeat(1, 16)).isnan().all()


@pytest.mark.parametrize(
    ("width", "k_dim"), [(3072, 12), (4096, 12), (576, 64), (13, 13), (64, 1), (64, 7)]
)
def test_the_prefill_head_is_the_oracles(width, k_dim):
    last = states(2, width, dtype=torch.bfloat16)
    table = [
        [seeds.pick_seed("b", "k", n, k_dim), *seeds.rotation_seeds("b", "k", n, k_dim)]
        for n in range(2)
    ]
    expected = [oracle.project(last[n].float(), "b", "k", n, k_dim) for n in range(2)]
    ours = KERNELS.project(last.to(DEVICE), upload(table)).cpu()
    torch.testing.assert_close(ours, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "num_more"), [(256, 0), (288, 1)])
def test_seeded_logits_are_the_twins(dtype, width, num_more):
    logits = states(4, width + num_more, dtype=dtype).to(DEVICE)
    hashes = upload([[0, 0], [0, 2**32 - 1], [0, KEEP_LOGITS], [0, width - 3]])[:, 1]
    expected = torch.empty_like(logits)
    twins.route(expected, logits, hashes, width, 8)
    assert KERNELS.route(logits, hashes, width, 8).equal(expected)
    assert expected[2].equal(logits[2])
    assert expected[3, :width].topk(8).indices.tolist() == [
        (width - 3 + rank) % width for rank in range(8)
    ]
