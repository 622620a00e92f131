"""Replay with drafts, and its absence without the flag."""

import json

import pytest

from tests.replay.network import (
    DIGITS,
    MASKED,
    MODES,
    answer,
    assert_same,
    chat,
    claim_of,
    enforce,
    in_one_batch,
    positions,
    top,
)
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, Server

pytestmark = pytest.mark.slow


def test_replays_under_speculative_decoding(
    tiny_model, ids, assert_matches_transformers
):
    model = tiny_model("qwen3")
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    flag = f"--speculative-config={json.dumps(drafts)}"
    env = INTERPRETED | INSPECTED | ONE_PROCESS | {"VLLM_POC_PROFILE": "gonka"}
    with Server(model, flag, "--no-enable-poc", env=env) as server:
        greedy = chat(server, temperature=0, logprobs_mode=MODES[0])
        raw = greedy | enforce(ids("1xyz"))
        processed = raw | {"temperature": 0.7, "logprobs_mode": MODES[1]}
        executed, *forced, bound = in_one_batch(
            server, [greedy, raw, processed, raw | DIGITS]
        )
        # The draft is the model itself, so it guesses these and misses the others.
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert_same(answer(server, greedy | claim_of(executed)), executed)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted
    assert_matches_transformers(executed, greedy)
    for choice, body in zip(forced, (raw, processed), strict=True):
        assert choice["token_ids"] == ids("1xyz")
        assert_matches_transformers(choice, body)
    assert positions(bound)[1]["logprob"] == MASKED
    free = top(positions(forced[0])[3])
    assert top(positions(bound)[3]) == pytest.approx(free, abs=1e-3)


def test_without_the_flags_replay_and_the_noise_are_absent(tiny_model, served, sampled):
    env = ONE_PROCESS | {"PYTHONPROFILEIMPORTTIME": "1"}
    with Server(tiny_model("qwen3"), env=env) as server:
        body = chat(server, max_tokens=24, logprobs_mode=MODES[1])
        stock = answer(server, body | enforce([9]))
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "vllm.v1.worker.cpu.sampler" in imported
    assert not [name for name in imported if name.startswith("vllm.replay")]

    assert stock["token_ids"] != sampled(body, stock["token_ids"])

    # Replay changes how tokens are written, and not their logprobs.
    ours = answer(
        served, body | {"logprobs_mode": MODES[0]} | enforce(stock["token_ids"])
    )
    assert ours["token_ids"] == stock["token_ids"]
    for a, b in zip(positions(ours), positions(stock), strict=True):
        assert a["logprob"] == pytest.approx(b["logprob"], abs=1e-3)
        assert len(b["token"]) <= 1
