"""`audit: true` on live servers, against Transformers and the NumPy noise."""

import numpy as np
import pytest

from tests.replay.network import (
    CHAT,
    DIGITS,
    EOS,
    MODES,
    STEPWISE,
    answer,
    audit,
    chat,
    enforce,
    open_stream,
)
from tests.replay.oracle import scores

TRACE = [200, 31, 7, 90, 64]
LOOPS = {"max_pattern_size": 2, "min_count": 3}


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_gaps_are_the_oracles(either_runner, logits_of, temperature):
    body = chat(either_runner, temperature=temperature, seed=2**62 + 5, max_tokens=9)
    logits = logits_of(body, TRACE).numpy()
    noised = scores(logits, body["seed"]) if temperature else logits
    gaps = noised.max(1) - noised[range(len(TRACE)), TRACE]

    # The replay adds an EOS, which is no part of the claim.
    found = audit(either_runner, body, TRACE, audit={"margin_clip": 3.5})
    assert found["gaps"] == pytest.approx(gaps, abs=1e-3)
    assert found["max_gap"] == pytest.approx(gaps.max(), abs=1e-3)
    margins = np.minimum(gaps * (temperature or 1), 3.5)
    assert found["mean_margin"] == pytest.approx(margins.mean(), abs=1e-3)
    assert (found["n_tokens"], found["n_misses"], found["passed"]) == (5, 5, False)


@pytest.mark.parametrize("mode", MODES)
def test_only_the_executors_seed_and_settings_pass(served, mode):
    body = chat(served, logprobs_mode=mode, max_tokens=40, ignore_eos=True)
    body |= {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}
    token_ids = answer(served, body)["token_ids"]
    honest = audit(served, body, token_ids, n=2)
    assert (honest["passed"], honest["n_misses"], honest["max_gap"]) == (True, 0, 0)
    assert (honest["n_tokens"], honest["n_misses_allowed"]) == (40, 6)
    assert not audit(served, body, token_ids, seed=8)["passed"]
    assert not audit(served, body, token_ids, temperature=0.2)["passed"]
    lenient = {"miss_rate": 1, "gap_limit": 99}
    assert audit(served, body, token_ids, seed=8, audit=lenient)["passed"]


@pytest.mark.parametrize("cut", ["top_k", "min_p"])
def test_a_token_just_outside_the_cut_is_a_narrow_miss(served, logits_of, cut):
    """An honest executor's rounding may have kept it."""
    body = chat(served, max_tokens=1)
    logits = logits_of(body, [0]).numpy()
    first, second = np.argsort(-logits[0])[:2].tolist()
    seed = next(s for s in range(999) if scores(logits, s).argmax() == second)
    limit = {"top_k": 1} if cut == "top_k" else {"min_p": 1}
    found = audit(served, body | limit, [second], seed=seed)
    assert found["gaps"] == pytest.approx(
        [logits[0, first] - logits[0, second]], abs=1e-3
    )


def test_a_forbidden_token_has_an_endless_gap(served):
    found = audit(served, chat(served, min_tokens=3), [EOS])
    assert (found["gaps"], found["passed"]) == ([9999], False)


def test_the_end_is_judged_as_a_token(served, logits_of):
    body = chat(served, "question 1", max_tokens=40, seed=1)
    whole = answer(served, body)["token_ids"]
    assert (len(whole), whole[-1]) == (37, EOS)
    for honest in whole, whole[:-1]:
        found = audit(served, body, honest)
        assert (found["passed"], found["end_gap"]) == (True, 0)

    noised = scores(logits_of(body, whole).numpy(), 1)
    for length in 0, 4, 35:
        gap = noised[length].max() - noised[length, EOS]
        for cut in whole[:length], [*whole[:length], EOS]:
            found = audit(served, body, cut)
            assert found["end_gap"] == pytest.approx(gap, abs=1e-3)
            assert not found["passed"]
    found = audit(served, body, whole[:4], max_tokens=4)
    assert (found["passed"], found["end_gap"]) == (True, None)


@pytest.mark.parametrize("fields", [{"min_tokens": 3}, {"ignore_eos": True}, DIGITS])
def test_an_end_where_none_is_allowed_has_an_endless_gap(served, fields):
    body = chat(served) | fields
    for cut in [], answer(served, body)["token_ids"][:2]:
        found = audit(served, body, cut)
        assert (found["n_misses"], found["end_gap"]) == (0, 9999)
        assert not found["passed"]


@pytest.mark.parametrize(
    ("prompt", "fields", "reason"),
    [
        ("Hi", {"logit_bias": {"9": 4}, "stop_token_ids": [9]}, "stop"),
        ("Hi", {"logit_bias": {"64": 3}, "stop": ["a"]}, "stop"),
        ("Hi", DIGITS, "stop"),
        ("Hi", {"logit_bias": {"9": 9}, "repetition_detection": LOOPS}, "repetition"),
        ("Hi", {"echo": True, "max_tokens": 4}, "length"),
        ("a" * 1021, {}, "length"),
    ],
    ids=["stop-id", "stop-string", "grammar", "repetition", "echo", "context"],
)
def test_each_honest_way_to_end_passes(served, prompt, fields, reason):
    body = chat(served, prompt, max_tokens=None) | fields
    executed = answer(served, body)
    assert executed["finish_reason"] == reason
    found = audit(served, body, executed["token_ids"])
    assert (found["passed"], found["text"]) == (True, executed["message"]["content"])


def test_tokens_past_a_stop_fail_the_audit(served, ids):
    lenient = {"miss_rate": 1, "gap_limit": 99}
    found = audit(served, chat(served, stop=["b"]), ids("abcd"), audit=lenient)
    assert (found["n_tokens"], found["n_past_stop"], found["passed"]) == (2, 2, False)


def test_a_stream_has_the_verdict_in_its_last_chunk(served):
    body = chat(served, max_tokens=9) | enforce(TRACE) | {"audit": True}
    *earlier, last = open_stream(served, body)
    assert last["audit"]["gaps"] == pytest.approx(
        served.ok(CHAT, body)["audit"]["gaps"]
    )
    assert not any("audit" in event for event in earlier)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seed": None}, "seed"),
        ({"seed": -1}, "seed"),
        ({"audit": "yes"}, "true, false or an object"),
        ({"audit": {"miss_rate": 2}}, "audit.miss_rate"),
        ({"audit": {"gap": 2}}, "audit.gap"),
        ({"enforced_str": "Hi"}, "enforced_tokens"),
        (STEPWISE, "stepwise"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
    ],
)
def test_an_audit_that_cannot_be_done_is_refused_by_name(served, fields, cause):
    reply = served.post(CHAT, chat(served, audit=True) | enforce([9]) | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "audit")
    assert cause in reply.json()["error"]["message"]
