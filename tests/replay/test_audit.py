"""`audit: true` on live servers, against Transformers and the NumPy noise."""

import numpy as np
import pytest

from tests.replay.network import (
    CHAT,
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
