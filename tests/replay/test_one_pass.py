"""A replay in one pass gives the reply that stepping gives."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.replay.network import (
    CHAT,
    EOS,
    MASKED,
    MODES,
    STEPWISE,
    answer,
    assert_one_pass_is_stepping,
    assert_replays_and_audits,
    assert_same,
    chat,
    enforce,
    joined,
    open_stream,
    paused,
    positions,
)

# In the tiny vocabulary these are "1", "2", "a", "b" and the two bytes of an "é".
TOKENS = st.sampled_from([16, 17, 64, 65, 127, 102])
SETTINGS = st.fixed_dictionaries(
    {"logprobs_mode": st.sampled_from(MODES[::-1] + MODES[1:])},
    optional={
        "temperature": st.sampled_from([0, 0.5, 1, 1.5]),
        "top_k": st.sampled_from([3, 100]),
        "top_p": st.sampled_from([0.3, 0.95]),
        "min_p": st.sampled_from([0.01, 0.3]),
        "repetition_penalty": st.sampled_from([0.8, 1.5]),
        "frequency_penalty": st.sampled_from([-0.5, 1]),
        "presence_penalty": st.just(0.7),
        "min_tokens": st.integers(1, 6),
        "bad_words": st.sampled_from([["a"], ["ab", "121"]]),
        "logit_bias": st.just({"16": 3, "64": 2, "2": 4}),
        "structured_outputs": st.sampled_from(
            [{"regex": "[12ab]+"}, {"regex": "[12]+"}]
        ),
        "stop": st.sampled_from([["b1"], ["é", "aa"]]),
        "stop_token_ids": st.just([17]),
        "ignore_eos": st.just(True),
        "repetition_detection": st.just({"max_pattern_size": 2, "min_count": 3}),
        "top_logprobs": st.sampled_from([1, 20]),
    },
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.too_slow])
@given(SETTINGS, st.lists(TOKENS | st.just(EOS) | TOKENS, min_size=1, max_size=12))
def test_agrees_with_stepping_under_any_settings(served, fields, trace):
    body = chat(served, max_tokens=12) | fields | enforce(trace)
    assert_one_pass_is_stepping(served, body)


def every_processor(server, prompt, trace):
    """The grammar leaves a "c" where a bad word forbids the "a"."""
    return chat(
        server,
        prompt,
        logprobs_mode=MODES[1],
        max_tokens=len(trace),
        min_tokens=len(trace) - 2,
        repetition_penalty=1.2,
        frequency_penalty=0.02,
        presence_penalty=0.5,
        logit_bias={"2": 5},
        bad_words=["12a", "b1"],
        structured_outputs={"regex": "(12[ac]b|21)+[0-9a-z]*"},
        **enforce(trace),
    )


def test_agrees_across_the_end_of_a_step(either_runner, ids):
    """The first step of 512 tokens ends in the middle of a bad word."""
    body = every_processor(either_runner, "x" * 506, ids("12ab12ab21"))
    assert_one_pass_is_stepping(either_runner, body)


def test_agrees_across_tiles_that_requests_share(served, ids):
    traces = [ids("12ab21" * repeats) for repeats in (46, 5, 1)]
    bodies = [every_processor(served, "Hi", trace) for trace in traces]
    with paused(served):
        streams = [open_stream(served, body) for body in bodies]
    for stream, body in zip(streams, bodies, strict=True):
        assert_same(joined(stream), answer(served, body | STEPWISE), tolerance=1e-4)


def test_named_token_ids_get_their_logprobs(either_runner):
    body = chat(either_runner, logprob_token_ids=[5, 200]) | enforce([9, 8])
    assert_one_pass_is_stepping(either_runner, body)


def test_a_stream_has_a_chunk_for_each_token(served, ids):
    body = chat(served, max_tokens=99, stop=["ld!"], n=2) | enforce(ids("é world! Bye"))
    body["stream_options"] = {"include_usage": True}
    *events, usage = open_stream(served, body)
    assert usage["usage"]["completion_tokens"] == 2 * 9
    for index in 0, 1:
        chunks = [c for e in events for c in e["choices"] if c["index"] == index][1:]
        texts = [chunk["delta"].get("content") or "" for chunk in chunks]
        # Two characters are held back, as they might begin the stop string.
        assert texts == ["", "", "", "é", " ", "w", "o", "r", ""]
        assert [c["token_ids"] for c in chunks] == [[i] for i in ids("é world!")]
        assert [c["finish_reason"] for c in chunks] == [None] * 8 + ["stop"]


def test_it_is_one_step_and_only_the_prompt_comes_from_the_cache(served):
    def counts():
        names = "iteration_tokens_total_count", "prefix_cache_hits_total"
        return [served.metric(f"vllm:{name}") for name in names]

    body = chat(served, "q" * 70, max_tokens=99) | enforce([9] * 99)
    first, (num_steps, num_hits) = answer(served, body), counts()
    assert_same(answer(served, body), first, tolerance=1e-4)
    assert counts() == [num_steps + 1, num_hits + 64]


@pytest.mark.parametrize(
    ("fields", "num_masked", "is_stepped"),
    [
        ({"top_k": 40}, 2, False),
        ({"top_k": 40}, 3, True),
        ({"top_k": 39}, 20, False),  # A narrow sampler may have half.
        ({"top_k": 39}, 21, True),
        ({"top_k": 40, "replay_mode": "one-pass"}, 3, False),
    ],
)
def test_a_replay_that_would_break_the_support_rule_is_stepped(
    served, logits_of, fields, num_masked, is_stepped
):
    body = chat(served, logprobs_mode=MODES[1], max_tokens=40, ignore_eos=True) | fields
    trace = []
    for index in range(40):
        logits = logits_of(body, [*trace, 0])[-1]
        trace.append(int(logits.argmin() if index < num_masked else logits.argmax()))
    body |= enforce(trace)
    stepped = answer(served, body | STEPWISE)
    assert sum(p["logprob"] == MASKED for p in positions(stepped)) == num_masked

    before = served.metric("vllm:iteration_tokens_total_count")
    assert_same(answer(served, body), stepped, tolerance=1e-4)
    assert_same(joined(open_stream(served, body)), stepped, tolerance=1e-4)
    num_steps = served.metric("vllm:iteration_tokens_total_count") - before
    assert num_steps == 2 * (1 + 40 * is_stepped)


def test_survives_preemption(either_runner, ids):
    server = either_runner
    body = every_processor(server, "y" * 508, ids("12ab2112ab"))
    expected = answer(server, body)
    before = server.metric("vllm:num_preemptions_total")
    for attempt in range(50):
        salts = [{"cache_salt": f"{attempt}-{index}"} for index in range(3)]
        with paused(server):
            streams = [open_stream(server, body | salt) for salt in salts]
        with paused(server, preempt=True):
            pass
        for stream in streams:
            assert_same(joined(stream), expected, tolerance=1e-4)
        if server.metric("vllm:num_preemptions_total") > before:
            return
    pytest.fail("no replay was preempted")


def test_an_honest_answer_is_replayed_and_audited(either_runner):
    assert_replays_and_audits(either_runner)


def test_an_unknown_mode_is_refused_only_in_a_replay(served):
    body = chat(served, replay_mode="fast")
    assert served.post(CHAT, body).status_code == 200
    reply = served.post(CHAT, body | enforce([9]))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "replay_mode")
