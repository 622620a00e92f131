from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm.replay.engine import startup
from vllm.replay.engine.modes import LogprobsModes
from vllm.sampling_params import SamplingParams

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
# A request's mode, whether it wants logprobs, and its rows of logits.
_REQUEST = st.tuples(
    st.sampled_from([RAW, PROCESSED, None]), st.booleans(), st.integers(1, 3)
)


def new_request(mode, wants_logprobs):
    params = SamplingParams(logprobs=0 if wants_logprobs else None)
    return SimpleNamespace(sampling_params=params, logprobs_mode=mode)


@given(
    st.lists(_REQUEST, min_size=1, max_size=4),
    st.permutations(range(4)),
    st.sampled_from([RAW, PROCESSED]),
    st.booleans(),
)
def test_each_row_gets_its_requests_logits(requests, slots, default, keeps_processed):
    config = SimpleNamespace(
        logprobs_mode=default, return_sampling_mask=keeps_processed
    )
    modes = LogprobsModes(config, 4)
    rows = []
    for slot, (mode, wanted, num_rows) in zip(slots, requests, strict=False):
        modes.add_request(slot, new_request(PROCESSED, True))
        modes.add_request(slot, new_request(mode, wanted))
        rows += [(slot, wanted and (mode or default))] * num_rows

    raw = torch.zeros(len(rows), 3, dtype=torch.bfloat16)
    processed = torch.ones(len(rows), 3)
    batch = np.array(slots[: len(requests)])
    chosen = modes.select(raw, processed, batch, torch.tensor([s for s, _ in rows]))
    for row, (_, mode) in zip(chosen, rows, strict=True):
        assert not mode or row.tolist() == [mode == PROCESSED] * 3
    assert modes.any_processed(batch) == any(mode == PROCESSED for _, mode in rows)
    assert processed.all() or not keeps_processed


def test_a_server_of_logits_is_refused_at_start_up():
    with pytest.raises(ValueError, match=r"raw_logits; --no-enable-replay"):
        startup.enable(SimpleNamespace(logprobs_mode="raw_logits"))
