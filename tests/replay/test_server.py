"""Replay on live servers. What the sampler does is checked on both runners."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.replay.network import (
    CHAT,
    DIGITS,
    EOS,
    MASKED,
    MODES,
    STEPWISE,
    answer,
    assert_same,
    chat,
    claim_of,
    enforce,
    gap,
    in_one_batch,
    joined,
    open_stream,
    paused,
    positions,
    replay,
    top,
)
from tests.support.receiver import wait_until
from tests.support.tiny_models import VOCAB_SIZE
from vllm.replay.service.routes import MAX_BODY_BYTES

CONTEXT = 1024


def test_replays_in_both_modes_share_a_batch_with_chat(
    either_runner, assert_matches_transformers
):
    server = either_runner
    bodies = [
        chat(server, f"Question {index}", logprobs_mode=mode, min_p=0.5)
        for index, mode in enumerate(MODES * 2)
    ]
    executed = in_one_batch(server, bodies)
    for choice, body in zip(executed, bodies, strict=True):
        assert_matches_transformers(choice, body)

    replays = [bodies[i] | claim_of(executed[i]) for i in (0, 1)]
    together = in_one_batch(server, [bodies[3], *replays, bodies[2]])
    for choice, index in zip(together, (3, 0, 1, 2), strict=True):
        assert_same(choice, executed[index])


@pytest.mark.parametrize("mode", MODES)
def test_forces_tokens_that_the_model_would_not_choose(
    either_runner, assert_matches_transformers, mode
):
    body = chat(either_runner, logprobs_mode=mode, min_p=0.9, max_tokens=9)
    choice = answer(either_runner, body | enforce([255, 0]))
    assert choice["token_ids"] == [255, 0, EOS]
    assert choice["finish_reason"] == "stop"
    assert (positions(choice)[0]["logprob"] == MASKED) == (mode == MODES[1])
    assert_matches_transformers(choice, body)


def test_min_tokens_still_masks_eos(either_runner, assert_matches_transformers):
    body = chat(either_runner, logprobs_mode=MODES[1], min_tokens=50, max_tokens=60)
    choice = answer(either_runner, body | enforce([40]))
    assert choice["token_ids"] == [40, EOS]
    assert positions(choice)[1]["logprob"] == MASKED
    assert_matches_transformers(choice, body)


def test_replays_under_a_grammar(either_runner):
    bodies = [chat(either_runner, logprobs_mode=mode, **DIGITS) for mode in MODES]
    executed = in_one_batch(either_runner, bodies)
    replays = [bodies[i] | claim_of(executed[i]) for i in (0, 1)]
    for ours, theirs in zip(
        in_one_batch(either_runner, replays), executed, strict=True
    ):
        assert theirs["message"]["content"].isdigit()
        assert positions(theirs)[-1]["logprob"] == pytest.approx(0, abs=1e-5)
        assert_same(ours, theirs)


def test_a_grammar_that_rejects_a_token_is_switched_off(either_runner, ids):
    body = chat(either_runner, logprobs_mode=MODES[0]) | enforce(ids("1xyz"))
    free, bound = map(positions, in_one_batch(either_runner, [body, body | DIGITS]))
    assert bound[0]["logprob"] > free[0]["logprob"] + 1
    assert bound[1]["logprob"] == MASKED
    for ours, theirs in zip(bound[2:], free[2:], strict=True):
        assert top(ours) == pytest.approx(top(theirs), abs=1e-3)


def test_replays_at_the_context_limit(either_runner):
    """The prompt takes two chunks, and the replay finds it in the prefix cache."""
    server = either_runner
    body = chat(server, "ab" * 510 + "c", logprobs_mode=MODES[1], max_tokens=None)
    executed = answer(server, body)
    assert (len(executed["token_ids"]), executed["finish_reason"]) == (3, "length")
    assert_same(replay(server, body, executed), executed)
    # An executor with a longer context may have been asked for more.
    assert_same(replay(server, body | {"max_tokens": 10**6}, executed), executed)

    reply = server.post(CHAT, body | enforce([*executed["token_ids"], 9]))
    assert reply.status_code == 400
    assert f"context of {CONTEXT}" in reply.text
    assert reply.json()["error"]["param"] is None


def test_a_prompt_that_fills_the_context_is_the_requests_fault(served):
    for length in (CONTEXT, CONTEXT + 1):
        body = chat(served, "a" * length) | enforce([9])
        assert served.post(CHAT, body).status_code == 400


def test_stepping_survives_preemption(
    request, either_runner, assert_matches_transformers
):
    server = either_runner
    is_quick = request.node.callspec.id == "served"
    trace = [3 + 7 * index % 250 for index in range(300 if is_quick else 12)]
    body = chat(server, logprobs_mode=MODES[1], max_tokens=len(trace))
    before = server.metric("vllm:num_preemptions_total")
    stream = open_stream(server, body | enforce(trace) | STEPWISE)
    first = [next(stream), next(stream)]
    with paused(server, preempt=True):
        pass
    choice = joined([*first, *stream])
    assert server.metric("vllm:num_preemptions_total") > before
    assert choice["token_ids"] == trace
    assert_matches_transformers(choice, body)


def test_an_id_outside_the_vocabulary_is_refused_and_the_engine_lives(either_runner):
    body = chat(either_runner, max_tokens=2)
    reply = either_runner.post(CHAT, body | enforce([9, VOCAB_SIZE]))
    assert reply.status_code == 400
    assert f"vocabulary of {VOCAB_SIZE}" in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == "enforced_tokens"
    assert answer(either_runner, body | enforce([9, 8]))["token_ids"] == [9, 8]


@pytest.mark.parametrize(
    "claim",
    [
        enforce([-1]),
        enforce([2**64]),
        enforce(["Hello"]),
        enforce(["\ud83d"]),
        enforce([9] * 5000),
        {"enforced_tokens": "9"},
        {"enforced_tokens": {"tokens": [None]}},
        {"enforced_str": 9},
        {"enforced_str": "\ud83d"},
        {"enforced_str": "a" * 5000},
    ],
    ids=range(10),
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_claim_that_cannot_be_run_is_refused_before_any_stream(served, claim, stream):
    reply = served.post(CHAT, chat(served, max_tokens=None, stream=stream) | claim)
    assert reply.status_code == 400, reply.text
    # A node with a longer context could run the long ones.
    convicts = reply.json()["error"]["param"] == "enforced_tokens"
    assert convicts == (len(str(claim)) < 5000)


def test_another_models_ids_convict_nobody(served):
    body = chat(served, model="other") | enforce([VOCAB_SIZE])
    assert served.post(CHAT, body).json()["error"]["param"] != "enforced_tokens"


def test_a_replay_shows_its_logprobs_and_ids_unasked(served):
    body = chat(served, logprobs=False, top_logprobs=None, return_token_ids=False)
    body |= enforce([9, 8])
    for choice in answer(served, body), joined(open_stream(served, body)):
        assert choice["token_ids"] == [9, 8, EOS]
        assert [len(top(position)) for position in positions(choice)] == [5] * 3


def test_replays_are_counted_by_status(served):
    def counts():
        statuses = ("200", "400", "499", "500", "503")
        return [served.metric("vllm:replays_total", status=s) for s in statuses]

    def rises():
        return [now - then for now, then in zip(counts(), before, strict=True)]

    before = counts()
    replay = chat(served) | enforce([9])
    answer(served, chat(served, 'Not a replay: "enforced_str": "x"', enforced_str=None))
    answer(served, replay)
    joined(open_stream(served, replay))
    served.post(CHAT, replay | {"temperature": "hot"})
    served.post(CHAT, replay | enforce(["\ud83d"]))
    (event,) = open_stream(served, replay | {"structured_outputs": {"regex": "("}})
    assert event["error"]["code"] == 400
    with paused(served):
        served.post(CHAT, replay | {"stream": True}, stream=True).close()
        wait_until(lambda: sum(rises()) == 6, 60)
    assert rises() == [2, 3, 1, 0, 0]


def test_a_claim_that_leaves_no_token_never_reads_as_a_pass(served, ids):
    """After "1" the grammar wants "x", which the request does not allow."""
    body = chat(
        served,
        logprobs_mode=MODES[1],
        structured_outputs={"regex": "1x|22"},
        allowed_token_ids=[*ids("12"), EOS],
    )
    assert served.post(CHAT, body | enforce(ids("12"))).status_code == 500


def test_an_aborted_replay_is_a_503(served):
    body = chat(served, max_tokens=None) | enforce([9] * 1000)
    with ThreadPoolExecutor(1) as pool, paused(served):
        reply = pool.submit(served.post, CHAT, body)
        while not reply.done():
            served.ok("/abort_requests", {})
    assert reply.result().status_code == 503


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_k": 3, "top_p": 0.9},
        {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1},
        {"logit_bias": {"2": 4}, "min_tokens": 5},
        {"logit_bias": {"2": 4}, "ignore_eos": True},
        {"logit_bias": {"9": 4}, "stop_token_ids": [9]},
        {"logit_bias": {"64": 3}, "stop": ["a"]},
        {"allowed_token_ids": [64, 65, 66], "bad_words": ["ab"]},
        {"prompt_logprobs": 1, "return_tokens_as_token_ids": True},
    ],
    ids=",".join,
)
def test_keeps_the_executors_settings(served, fields):
    body = chat(served, logprobs_mode=MODES[1], max_tokens=24) | fields
    executed = answer(served, body)
    if fields.keys() & {"stop", "stop_token_ids", "min_tokens"}:
        assert executed["finish_reason"] == "stop"
    if "ignore_eos" in fields:
        assert EOS in executed["token_ids"][:-1]
    assert_same(replay(served, body, executed), executed)


def test_a_perturbed_executor_shows_a_clear_gap(served):
    body = chat(served, logprobs_mode=MODES[0], max_tokens=16, ignore_eos=True)
    honest = answer(served, body)
    served.ok("/perturb", {"seed": 1, "sigma": 0.01})
    try:
        cheat = answer(served, body)
    finally:
        served.ok("/reset")
    assert gap(replay(served, body, honest), honest) < 1e-4
    assert gap(replay(served, body, cheat), cheat) > 0.05


def test_an_answer_that_runs_past_a_stop_comes_back_shorter(served):
    body = chat(served, max_tokens=3)
    assert answer(served, body | enforce([9, EOS, 9]))["token_ids"] == [9, EOS]
    assert answer(served, body | enforce([9] * 2000))["token_ids"] == [9] * 3


def test_enforced_str_wins_and_gets_one_eos(served, ids):
    body = chat(served, max_tokens=None) | enforce([9])
    assert answer(served, body | {"enforced_str": "Hi"})["token_ids"] == [
        *ids("Hi"),
        EOS,
    ]
    assert answer(served, body | {"enforced_str": ""})["token_ids"] == [9, EOS]
    assert answer(served, body | enforce([9, EOS]))["token_ids"] == [9, EOS]
    assert answer(served, body | enforce([]))["token_ids"] == [EOS]


def test_every_choice_is_forced(served):
    body = chat(served, n=3) | enforce([9, 8])
    choices = served.ok(CHAT, body)["choices"]
    assert [choice["token_ids"] for choice in choices] == [[9, 8, EOS]] * 3
    assert answer(served, body | {"use_beam_search": True})["token_ids"] == [9, 8, EOS]


def test_a_replay_that_names_no_mode_takes_chats_default(served):
    """Nothing is masked, so the top tokens would suggest raw logprobs."""
    body = chat(served)
    executed = answer(served, body)
    assert_same(replay(served, body, executed), executed)


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("replay_mode", ["one-pass", "stepwise"])
def test_a_replays_reply_names_its_mode(served, mode, replay_mode):
    body = chat(served, logprobs_mode=mode, replay_mode=replay_mode) | enforce([9, 8])
    replies = [served.ok(CHAT, body), *open_stream(served, body)]
    assert {reply["logprobs_mode"] for reply in replies} == {mode or MODES[1]}


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"audit": True}, "audit"),
        ({"use_beam_search": True, "logprobs_mode": MODES[1]}, "logprobs_mode"),
    ],
)
def test_chat_refuses_what_it_would_ignore(served, fields, blamed):
    reply = served.post(CHAT, chat(served) | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, blamed)


def test_a_claim_reaches_the_handler_through_invocations(served):
    reply = served.ok("/invocations", chat(served) | enforce([9, 8]))
    assert reply["choices"][0]["token_ids"] == [9, 8, EOS]


def test_a_body_past_the_limit_does_not_read_as_a_pass(served):
    body = chat(served, padding="a" * MAX_BODY_BYTES) | enforce([9])
    reply = served.post(CHAT, body)
    assert (reply.status_code, str(MAX_BODY_BYTES) in reply.text) == (413, True)


def test_chat_is_processed_unless_it_says_otherwise(served):
    body = chat(served, top_k=1, max_tokens=1)
    (position,) = positions(answer(served, body))
    assert top(position) == {position["token"]: 0} | dict.fromkeys("0123", MASKED)
    reply = served.post(CHAT, body | {"logprobs_mode": "raw_logits"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logprobs_mode")


def test_ordinary_requests_keep_their_tokens(either_runner, oracle, ids):
    body = chat(either_runner, temperature=0)
    assert answer(either_runner, body)["token_ids"] == oracle.greedy(
        ids("Hello there"), 4
    )


def test_completions_are_left_alone(served, ids):
    body = served.completion("Hello there", 1, logprobs=2, temperature=1, top_k=1)
    assert served.post("/v1/completions", body | enforce([9])).status_code == 400
    body |= {"return_tokens_as_token_ids": True}
    (choice,) = served.ok("/v1/completions", body)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{choice['token_ids'][0]}"]
    assert choice["logprobs"]["token_logprobs"][0] < -1
