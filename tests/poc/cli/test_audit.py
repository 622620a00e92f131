"""`vllm poc audit`, on logs of what a live server answered."""

import json
from pathlib import Path

import pytest

from tests.replay.network import CHAT, chat
from tests.support.data import ROOT
from vllm.poc.cli import chats
from vllm.poc.cli.audit import pooled

SAMPLE = ROOT / "tests/data/chat-log.jsonl"


def write(*records):
    Path("log").write_text("".join(json.dumps(each) + "\n" for each in records))


@pytest.fixture(scope="module")
def logged(served):
    def run(**fields):
        request = chat(served, max_tokens=12, ignore_eos=True) | fields
        reply = served.post(CHAT, request)
        text = reply.content.decode()
        return {
            "request": request,
            "response": text if "stream" in fields else reply.json(),
        }

    return run


def test_honest_answers_pass_in_each_form(poc, served, logged):
    stream = logged(stream=True, n=2, seed=3, stream_options={"include_usage": True})
    as_text = {name: json.dumps(part) for name, part in logged(seed=9).items()}
    write(logged(n=2), stream, as_text, logged(temperature=0, seed=None), as_text)
    run = poc("audit", "log", "--json", on=served)
    assert (run.code, run.json["fraud_detected"], run.json["skipped"]) == (0, False, [])
    assert (run.json["n_tokens"], run.json["n_misses"]) == (6 * 12, 0)
    places = [(each["record"], each["choice"]) for each in run.json["answers"]]
    assert places == [(1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (4, 0)]
    assert run.err == "note: log: 1 answers repeat others, and count once\n"


def test_another_seed_is_fraud_unless_the_flags_allow_it(poc, served, logged):
    cheat = logged(seed=8)
    cheat["request"]["seed"] = 1
    write(logged(), cheat)
    run = poc("audit", "log", on=served)
    assert run.code == 2
    assert "\nrecord 2 " in run.out
    assert "record 1" not in run.out
    flags = ["--network=glm", "--miss-rate=1", "--json"]
    assert poc("audit", "log", *flags, on=served).json["answers"][0]["gap_limit"] == 5.5
    assert poc("audit", "log", *flags, "--gap-limit=99", on=served).code == 0
    run = poc("audit", "log", *flags, "--gap-limit=99", "--margin-limit=.01", on=served)
    assert (run.code, run.json["n_failed"]) == (2, 0)


def test_ids_that_no_honest_node_gives_are_a_failure(poc, served, logged):
    record = logged()
    record["response"]["choices"][0]["token_ids"][3] = 10**9
    write(record)
    run = poc("audit", "log", on=served)
    assert run.code == 2
    assert "outside the vocabulary" in run.out


def test_what_cannot_be_audited_is_named_and_left_out(poc, served, logged):
    good = logged()
    unfit = {
        "seed": logged(seed=None),
        "return_token_ids": logged(return_token_ids=False),
        "an error": logged(temperature=-1),
        "'response'": {"request": good["request"]},
        "'request'": 7,
        "not JSON": good | {"response": "data: {"},
        "response.choices": good | {"response": {"choices": 3}},
        "a replay": good | {"request": good["request"] | {"enforced_str": "Hi"}},
    }
    write(*unfit.values())
    poc("audit", "log", on=served).assert_error("no answer", *unfit)

    good["response"]["prompt_token_ids"].append(5)
    write(*unfit.values(), good)
    run = poc("audit", "log", "--json", on=served)
    assert (run.code, run.json["n_answers"]) == (0, 1)
    for cause, skipped in zip(unfit, run.json["skipped"], strict=True):
        assert cause in skipped["cause"]
    assert "another prompt" in run.err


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
    poc("audit", "log").assert_error("log", "not JSON" if "{" in text else "no records")


def test_the_sample_log_opens_whole_however_it_is_saved(tmp_path):
    answers, skipped = chats.read(SAMPLE)
    assert ([len(each.token_ids) for each in answers], skipped) == ([32] * 3, [])
    lines = SAMPLE.read_text().splitlines()
    records = [json.loads(line, parse_int=float) for line in lines]
    text = json.dumps(records, indent=2).replace("\n", "\r\n")
    (tmp_path / "log").write_text(text, "utf-16")
    resaved, _ = chats.read(tmp_path / "log")
    assert resaved == answers
    assert {type(i) for answer in resaved for i in answer.token_ids} == {int}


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
