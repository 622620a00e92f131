"""Replay with drafts, with reasoning, and its absence without the flag."""

import json

import pytest
from tokenizers.models import BPE

from tests.gonka.release.gateway import assert_serves_what_the_gateway_passes
from tests.replay.network import (
    DIGITS,
    MASKED,
    MODES,
    STEPWISE,
    answer,
    assert_one_pass_is_stepping,
    assert_same,
    chat,
    claim_of,
    enforce,
    in_one_batch,
    joined,
    open_stream,
    paused,
    positions,
    top,
)
from tests.support import tiny_models
from tests.support.server import (
    INSPECTED,
    INTERPRETED,
    LOGS_IMPORTS,
    ONE_PROCESS,
    Server,
)

pytestmark = pytest.mark.slow


def test_replays_under_speculative_decoding(
    tiny_model, ids, assert_matches_transformers, sampled
):
    model = tiny_model("qwen3")
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    flag = f"--speculative-config={json.dumps(drafts)}"
    markers = '--reasoning-config={"reasoning_start_str":"<[","reasoning_end_str":"]>"}'
    env = INTERPRETED | INSPECTED | ONE_PROCESS | {"VLLM_POC_PROFILE": "gonka"}
    with Server(model, flag, "--no-enable-poc", markers, env=env) as server:
        greedy = chat(server, temperature=0, logprobs_mode=MODES[0]) | STEPWISE
        raw = greedy | enforce(ids("1xyz"))
        processed = raw | {"temperature": 0.7, "logprobs_mode": MODES[1]}
        executed, *forced, bound = in_one_batch(
            server, [greedy, raw, processed, raw | DIGITS]
        )
        # The draft is the model itself, so it guesses these and misses the others.
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert_same(answer(server, greedy | claim_of(executed)), executed)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted

        # The profile's noise picks the tokens, whether or not a draft guesses them.
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        seeded = chat(server, temperature=0.3, max_tokens=8, ignore_eos=True)
        at_once = raw | {"replay_mode": "one-pass"}
        with paused(server):
            streams = [open_stream(server, body) for body in (seeded, at_once)]
        drawn, beside_drafts = map(joined, streams)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > accepted
        assert drawn["token_ids"] == sampled(seeded, drawn["token_ids"])
        assert_same(beside_drafts, forced[0])

        # The step ends after "<[a", and the budget after "b".
        thinking = chat(server, "p" * 509, logprobs_mode=MODES[1], max_tokens=8)
        thinking |= {"thinking_token_budget": 2} | enforce(ids("<[abc]>d"))
        found = positions(assert_one_pass_is_stepping(server, thinking))
        assert [p["logprob"] for p in found[4:7]] == [MASKED, 0, 0]
        assert_serves_what_the_gateway_passes(server)
    assert_matches_transformers(executed, greedy)
    for choice, body in zip(forced, (raw, processed), strict=True):
        assert choice["token_ids"] == ids("1xyz")
        assert_matches_transformers(choice, body)
    assert positions(bound)[1]["logprob"] == MASKED
    free = top(positions(forced[0])[3])
    assert top(positions(bound)[3]) == pytest.approx(free, abs=1e-3)


def thinking_tokenizer(folder):
    """The tiny tokenizer, with its last two tokens renamed."""
    markers, plain = ["<think>", "</think>"], tiny_models.tokenizer()
    vocab = plain.convert_ids_to_tokens(list(range(len(plain) - 2))) + markers
    plain.backend_tokenizer.model = BPE({t: i for i, t in enumerate(vocab)}, [])
    plain.add_tokens(markers)
    plain.save_pretrained(folder)
    return plain


def test_reasoning_gates_the_grammar_and_a_flag_chooses_stepping(tiny_model, tmp_path):
    ids = thinking_tokenizer(tmp_path).encode
    flags = [f"--tokenizer={tmp_path}", "--reasoning-parser=deepseek_r1"]
    flags += ["--enable-replay", "--replay-mode=stepwise"]
    flags += ["--max-num-batched-tokens=16"]
    with Server(tiny_model("qwen3"), *flags, env=ONE_PROCESS) as server:
        trace = ids("<think>Let me see.</think>123")
        body = chat(server, logprobs_mode=MODES[1], max_tokens=99, **DIGITS)
        body |= enforce(trace)
        choice = assert_one_pass_is_stepping(server, body)
        assert choice["message"]["content"] == "123"
        digits = set(map(str, ids("0123456789")))
        is_bound = [set(top(p)) < digits for p in positions(choice)[:-1]]
        assert is_bound == [False] * 13 + [True] * 3
        budget = body | {"thinking_token_budget": 3}
        found = positions(assert_one_pass_is_stepping(server, budget))
        assert [p["logprob"] == MASKED for p in found[3:5]] == [False, True]

        # With a step for each token, unless the replay asks for an audit.
        def num_steps(**fields):
            before = server.metric("vllm:iteration_tokens_total_count")
            answer(server, body | fields)
            return server.metric("vllm:iteration_tokens_total_count") - before

        assert num_steps(audit=True) <= 3 < len(trace) <= num_steps()


def test_without_the_flags_replay_and_the_noise_are_absent(tiny_model, served, sampled):
    env = ONE_PROCESS | LOGS_IMPORTS
    with Server(tiny_model("qwen3"), env=env) as server:
        body = chat(server, max_tokens=24)
        stock = answer(server, body)
        refused = server.post("/v1/chat/completions", body | enforce([9]))
        assert refused.status_code == 400
        assert "--enable-replay" in refused.text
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
