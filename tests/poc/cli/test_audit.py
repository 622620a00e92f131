"""`vllm poc audit`, on logs of what a live server answered."""

import json
from copy import deepcopy
from pathlib import Path

import pytest

from tests.replay.network import CHAT, EOS, MODES, chat, enforce
from vllm.poc.cli.audit.summary import pooled

_DIGIT = {"enum": [1, 2, 3]}
SCHEMA = {"type": "object", "properties": {"b": _DIGIT, "a": _DIGIT}}
SCHEMA["required"] = ["b", "a"]
AS_JSON = {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}
# Left alone, the tiny model would write tabs, newlines and spaces to the end.
AS_JSON |= {"max_tokens": 40, "logit_bias": dict.fromkeys([197, 198, 201, 220], -99)}


def write(*records, **options):
    Path("log").write_text("".join(json.dumps(r, **options) + "\n" for r in records))


def choice(record):
    return record["response"]["choices"][0]


@pytest.fixture(scope="module")
def logged(served):
    """A record. `forced` changes what the server runs, and not what the log says."""

    def run(forced=None, **fields):
        plain = {"logprobs": False, "top_logprobs": None, "ignore_eos": True}
        request = chat(served, max_tokens=12) | plain | fields
        reply = served.post(CHAT, request | (forced or {}))
        response = reply.content.decode() if "stream" in fields else reply.json()
        if forced and not request["logprobs"] and "stream" not in fields:
            response["choices"][0]["logprobs"] = None
        return {"request": request, "response": response}

    return run


@pytest.fixture
def audit(poc, served):
    def run(*records, flags=(), **options):
        write(*records, **options)
        return poc("audit", "log", "--json", *flags, on=served)

    return run


def test_honest_answers_pass_in_each_form(audit, logged):
    stream = logged(stream=True, n=2, seed=3, stream_options={"include_usage": True})
    as_text = {name: json.dumps(part) for name, part in logged(seed=9).items()}
    lines = logged(stream=True, seed=10)
    lines["response"] = lines["response"].split("\n")
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    echo = {"echo": True, "messages": begun, "add_generation_prompt": False}
    run = audit(
        *(logged(n=2), stream, as_text, logged(temperature=0, seed=None), as_text),
        *(lines, logged(**echo), logged(n=2, seed=2**63 - 1), logged(n=2, seed=-2)),
    )
    assert (run.code, run.json["fraud_detected"], run.json["skipped"]) == (0, False, [])
    assert (run.json["n_tokens"], run.json["n_misses"]) == (12 * 12, 0)
    places = [(each["record"], each["choice"]) for each in run.json["answers"]]
    assert places[:6] == [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (4, 0)]
    assert run.json["n_failed"] == 0
    assert run.err == "note: log: 1 answers repeat others, and count once\n"


@pytest.mark.parametrize("seed", [0, 2**32])
def test_a_choices_seed_may_have_wrapped_at_32_bits(audit, logged, seed):
    record = logged({"seed": seed}, seed=2**32 - 1)
    choice(record)["index"] = 1
    assert audit(record).code == 0


def test_another_seed_is_fraud_unless_the_flags_allow_it(poc, served, audit, logged):
    records = logged(), logged({"seed": 8}, seed=1)
    write(*records)
    run = poc("audit", "log", on=served)
    assert run.code == 2
    assert "\nrecord 2 " in run.out
    assert "record 1" not in run.out
    flags = ["--network=glm", "--miss-rate=1"]
    assert audit(*records, flags=flags).json["answers"][0]["gap_limit"] == 5.5
    assert audit(*records, flags=[*flags, "--gap-limit=99"]).code == 0
    run = audit(*records, flags=[*flags, "--gap-limit=99", "--margin-limit=.01"])
    assert (run.code, run.json["n_failed"]) == (2, 0)


def test_each_lazy_cheat_fails_and_is_named(poc, served, logged):
    def changed(record, **fields):
        record = deepcopy(record)
        choice(record).update(fields)
        return record

    honest = logged(ignore_eos=False)
    ids = choice(honest)["token_ids"]
    short = logged({"max_tokens": 4}, ignore_eos=False)
    empty = changed(honest, token_ids=[], message={"content": ""})
    del empty["response"]["usage"]
    cheats = [
        (changed(short, finish_reason="stop"), "ends early, after 4"),
        (logged({"max_tokens": 5}, ignore_eos=False), "ends early, after 5"),
        (logged(enforce(ids[:4]), ignore_eos=False), "the end's gap"),
        (empty, "ends early, after 0"),
        (changed(honest, message={"content": "Hard to say."}), "its text is not"),
        (
            changed(honest, token_ids=ids[:4]),
            f"counts {len(ids)} tokens, and the ids 4",
        ),
        (changed(honest, token_ids=[10**9] * 12), "outside the vocabulary"),
    ]
    write(honest, *(record for record, _ in cheats))
    run = poc("audit", "log", on=served)
    assert run.code == 2
    rows = [row for row in run.out.splitlines() if row.startswith("record")]
    for row, (_, cause) in zip(rows, cheats, strict=True):
        assert cause in row


def test_an_end_that_the_log_cannot_explain_is_no_failure(audit, logged):
    stream = logged(stream=True)
    stream["response"] = stream["response"].split("\n\n")[:5]
    filled = logged({"max_tokens": 5}, max_tokens=None)
    run = audit(stream, filled, logged(), flags=["--max-skipped=1"])
    assert (run.code, run.json["n_answers"]) == (0, 1)
    causes = [each["cause"] for each in run.json["skipped"]]
    assert ["interrupted" in causes[0], "--max-model-len" in causes[1]] == [True] * 2
    context = filled["response"]["usage"]["total_tokens"]
    assert audit(filled, flags=[f"--max-model-len={context}"]).code == 0
    assert audit(filled, flags=[f"--max-model-len={context + 1}"]).code == 2


def test_sorted_keys_excuse_only_an_answer_that_keeps_its_schema(audit, logged):
    honest = logged(**AS_JSON)
    assert list(json.loads(choice(honest)["message"]["content"])) == ["b", "a"]
    assert audit(honest).code == 0
    audit(honest, sort_keys=True).assert_error("keys are sorted", "no answer")
    scored = logged(**AS_JSON, logprobs=True, top_logprobs=5)
    assert audit(scored, flags=["--network=glm"]).json["votes"][0]["valid"]
    run = audit(scored, flags=["--network=glm"], sort_keys=True)
    run.assert_error("no vote on record 1: the log's keys are sorted")

    texts = ['{"b": 1, "a": 7}', '{"b": 1}', "Hello"]
    cheats = [logged({"enforced_str": text}, **AS_JSON) for text in texts]
    run = audit(honest, *cheats, sort_keys=True)
    assert (run.code, run.json["n_failed"], run.json["n_skipped"]) == (2, 3, 1)
    other_order = logged({"enforced_str": '{"a": 1, "b": 1}'}, **AS_JSON)
    assert audit(other_order).code == 2


def test_a_lost_prompt_or_seed_is_no_failure(audit, logged):
    other = logged({"messages": [{"role": "user", "content": "Other"}]})
    rounded = logged({"seed": 2**62 + 5}, seed=float(2**62 + 5))
    audit(other, rounded).assert_error("another prompt", "rounded", "no answer")


def test_what_cannot_be_audited_is_named_and_leaves_no_verdict(audit, logged):
    good = logged()
    deep = json.loads("[" * 300 + "]" * 300)
    unfit = {
        "seed": logged(seed=None),
        "return_token_ids": logged(return_token_ids=False),
        "an error": logged(temperature=-1),
        "'response'": {"request": good["request"]},
        "'request'": 7,
        "not JSON": good | {"response": "data: {"},
        "response.choices": good | {"response": {"choices": 3}},
        "a replay": good | {"request": good["request"] | {"enforced_str": "Hi"}},
        "nests": good | {"request": good["request"] | {"user": deep}},
    }
    audit(*unfit.values()).assert_error("no answer", *unfit)

    run = audit(*unfit.values(), good)
    assert (run.code, run.json["fraud_detected"], run.json["n_skipped"]) == (1, None, 7)
    assert "only 1 of 8 answers" in run.err
    for cause, skipped in zip(unfit, run.json["skipped"], strict=True):
        assert cause in skipped["cause"]
    assert audit(*unfit.values(), good, flags=["--max-skipped=0.9"]).code == 0
    assert audit(*unfit.values(), logged({"seed": 8})).code == 2
    assert audit(unfit["seed"], good, logged(seed=8)).code == 0


def test_a_cut_last_line_costs_nothing(poc, served, logged):
    line = json.dumps(logged())
    Path("log").write_text(f"{line}\n{line[:200]}")
    run = poc("audit", "log", on=served)
    assert run.code == 0
    assert "skipped record 2: the file ends inside it" in run.err


@pytest.mark.parametrize("mode", MODES)
def test_the_network_votes_on_logprobs(poc, served, audit, logged, mode):
    asked = {"logprobs": True, "top_logprobs": 5, "logprobs_mode": mode}
    honest = logged(**asked, return_token_ids=False, seed=None)
    scaled = logged(**asked)
    for position in choice(scaled)["logprobs"]["content"]:
        for entry in position["top_logprobs"]:
            entry["logprob"] *= 9
    past_stop = logged(**asked, ignore_eos=False)
    choice(past_stop)["logprobs"]["content"][3]["token"] = str(EOS)
    records = honest, scaled, past_stop, logged(logprobs=True, top_logprobs=0, seed=2)

    run = audit(*records, flags=["--network=glm"])
    assert (run.code, run.json["n_scored"], run.json["n_invalid"]) == (0, 3, 2)
    first, second, third = run.json["votes"]
    assert (first["valid"], first["nearness"]) == (True, pytest.approx(0, abs=1e-3))
    # Each position is 8 / 10 / 2 away, and the slack is 0.1 / sqrt(12).
    assert second["similarity"] == pytest.approx(0.6 + 0.1 / 12**0.5, abs=1e-3)
    assert second["n_above_ceiling"] == 12
    assert second["n_above_ceiling_allowed"] == 3 * (mode == MODES[1])
    assert "should have stopped" in third["fault"]
    assert "no vote on record 4" in run.err
    assert "would vote 2 of 3 answers" in poc("audit", "log", on=served).out
    assert audit(honest).json["fraud_detected"] is None


def test_a_fault_of_the_server_gives_no_verdict(poc, served, logged, faulty):
    record = logged()
    record["request"]["model"] = "other"
    write(record)
    poc("audit", "log", on=served).assert_error("404", "--model")
    command = "audit", "log", "--model", served.model
    assert poc(*command, on=served).code == 0
    busy = faulty(served, lambda *_: 503)
    poc(*command, on=busy).assert_error("503")
    plain = faulty(served, lambda path, body, reply: reply.pop("audit") and None)
    poc(*command, on=plain).assert_error("--enable-replay")


@pytest.mark.parametrize("text", ["", "[]", '{"request": '])
def test_a_file_without_records_is_an_error(poc, text):
    Path("log").write_text(text)
    poc("audit", "log").assert_error("log", "inside" if "{" in text else "no records")


@pytest.mark.parametrize(
    ("num_answers", "num_failed", "num_misses", "is_fraud"),
    [
        (1, 1, 0, True),
        # 6 or more of 300 fail 0.4% of the time, and 5 or more 1.8%.
        (300, 5, 0, False),
        (300, 6, 0, True),
        # Of 100 tokens, 12 may miss. Of 30,000, 1,906 may.
        (1, 0, 7, False),
        (300, 0, 6, False),
        (300, 0, 7, True),
    ],
)
def test_the_pooled_verdict(num_answers, num_failed, num_misses, is_fraud):
    each = {"n_tokens": 100, "n_misses": num_misses, "miss_rate": 0.06}
    each |= {"max_gap": 1, "mean_margin": 0.5}
    results = [each | {"passed": i >= num_failed} for i in range(num_answers)]
    assert pooled(results)["fraud_detected"] is is_fraud
    assert pooled(results, margin_limit=0.51)["fraud_detected"] is is_fraud
    assert pooled(results, margin_limit=0.49)["fraud_detected"]
