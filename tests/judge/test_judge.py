"""Each of the judge's rules can fail: scripted hosts break them one at a time."""

import ast
import base64
import json
import math
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

from tests.judge import rules
from tests.judge.api_node import ApiNode, Round
from tests.judge.gateway import STREAMED, Answer, Gateway, chat
from tests.judge.ledger import Harm, Host, Ledger
from tests.judge.rules import MASKED, Position

CONVICTED, MISSED = ("executor", Harm.CONVICTION), ("executor", Harm.MISS)
VOTE_LOST = "validator", Harm.LOST_VOTE


def test_the_judge_imports_nothing_of_the_product():
    for path in Path(__file__).parent.glob("[!t]*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in getattr(node, "module", ""), *(a.name for a in node.names):
                    assert not name.startswith(("vllm", "tests.support")), path


def test_fraud_begins_at_31_of_200():
    assert [rules.is_fraud(count, 200) for count in (30, 31)] == [False, True]


def test_the_early_share_is_held_to_half_the_weighted_median():
    assert rules.least_early_share([(0.4, 10), (0.1, 3), (0.2, 3)]) == 0.2
    assert rules.least_early_share([(0.4, 1), (0.1, 3), (0.2, 3)]) == 0.1


def _positions(count, distance=0.0, logprob=-1.0, token="7"):
    """Each lies that far from one of the default."""
    top = {"7": -(1 + 2 * distance) / (1 - 2 * distance)}
    return [Position(token, logprob, top)] * count


def _among(total, count, **changes):
    return _positions(count, **changes) + _positions(total - count)


RAW = {"logprobs_mode": "raw_logprobs"}


@pytest.mark.parametrize(
    ("fields", "length", "replay", "rule"),
    [
        ({}, 10, _positions(11), None),
        ({}, 10, _positions(9), "length"),
        ({}, 10, _among(10, 1, token="8"), "tokens"),
        # A long answer has 0.1 / sqrt(N) of slack, and a short one counts as 100.
        ({}, 400, _positions(400, 0.048), None),
        ({}, 400, _positions(400, 0.05), "similarity"),
        ({}, 25, _positions(25, 0.068), None),
        ({}, 25, _positions(25, 0.07), "similarity"),
        ({}, 100, _among(100, 3, distance=0.31), None),
        ({}, 100, _among(100, 4, distance=0.31), "ceiling"),
        ({}, 100, _among(100, 4, distance=0.29), None),
        (RAW, 149, _among(149, 2, distance=0.31), None),
        (RAW, 149, _among(149, 3, distance=0.31), "ceiling"),
        ({}, 100, _among(100, 3, logprob=MASKED), None),
        ({}, 100, _among(100, 4, logprob=MASKED), "support"),
        ({"top_k": 40, "top_p": 0.95}, 10, _among(10, 2, logprob=MASKED), "support"),
        ({"top_k": 39}, 10, _among(10, 5, logprob=MASKED), None),
        ({"top_p": 0.94}, 10, _among(10, 5, logprob=MASKED), None),
        ({"top_p": 0.99, "temperature": 0.6}, 10, _among(10, 5, logprob=MASKED), None),
        ({"min_p": 0.1}, 10, _among(10, 5, logprob=MASKED), None),
        ({"min_p": 0.1}, 10, _among(10, 6, logprob=MASKED), "support"),
    ],
)
def test_a_replay_is_scored(fields, length, replay, rule):
    assert rules.broken_rule(chat(0, **fields), _positions(length), replay) == rule


@pytest.fixture
def scripted():
    """Starts a host whose `script(path, body)` gives a status, a reply and headers.

    A reply that is a list is sent as events.
    """
    servers = []

    def start(key, script):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                raw = self.rfile.read(int(self.headers["Content-Length"]))
                status, reply, *headers = script(self.path, json.loads(raw))
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                text = json.dumps(reply)
                if isinstance(reply, list):
                    events = (e if e == "[DONE]" else json.dumps(e) for e in reply)
                    text = "".join(f"data: {event}\n\n" for event in events)
                self.wfile.write(text.encode())

            def log_message(self, *args):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        return Host(key, f"http://127.0.0.1:{server.server_port}")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def _harms(ledger):
    return [(finding.key, finding.harm) for finding in ledger.findings]


def _answer(token="7", finish_reason="stop"):
    entry = {"token": token, "logprob": -1}
    logprobs = {"content": [entry | {"top_logprobs": [entry]}]}
    return {
        "choices": [{"index": 0, "logprobs": logprobs, "finish_reason": finish_reason}]
    }


USAGE = {"usage": {"total_tokens": 1}}
PREEMPTED = {"error": {"type": "poc_preempted", "code": 503}}
RETRY = "Retry-After", "1"
TOKENS_REFUSED = {"error": {"param": "enforced_tokens", "code": 400}}


@pytest.mark.parametrize(
    ("reply", "round_is_due", "harm"),
    [
        ((200, _answer() | USAGE), False, None),
        ((200, [_answer(), USAGE, "[DONE]"]), False, None),
        ((503, PREEMPTED, RETRY), True, None),
        ((503, {"error": "poc_generation_active"}, RETRY), True, None),
        ((200, [_answer(finish_reason=None), PREEMPTED, "[DONE]"]), True, None),
        ((503, PREEMPTED, RETRY), False, MISSED),
        ((503, PREEMPTED), True, MISSED),
        ((503, {"error": {"type": "overloaded"}}, RETRY), True, MISSED),
        ((200, [PREEMPTED, USAGE, "[DONE]"]), True, MISSED),
        ((200, [PREEMPTED]), True, MISSED),
        ((400, {"error": {"param": "bad_words"}}), False, MISSED),
        ((200, [_answer(), USAGE]), False, MISSED),
        ((200, _answer(finish_reason="abort") | USAGE), True, CONVICTED),
        ((200, [_answer(finish_reason="abort"), USAGE, "[DONE]"]), True, CONVICTED),
        ((200, _answer("token_id:7") | USAGE), False, CONVICTED),
    ],
)
def test_an_executors_reply_is_read(scripted, reply, round_is_due, harm):
    gateway = Gateway(ledger := Ledger())
    gateway.round_is_due = round_is_due
    request = chat(0, **STREAMED if isinstance(reply[1], list) else {})
    gateway.execute(scripted("executor", lambda *_: reply), request)
    assert _harms(ledger) == [harm] * bool(harm)


@pytest.mark.parametrize(
    ("length", "reply", "harm"),
    [
        (1, (200, _answer() | USAGE), None),
        (1, (200, [_answer(), USAGE, "[DONE]"]), None),
        (2, (200, _answer(finish_reason="abort") | USAGE), CONVICTED),
        (1, (400, TOKENS_REFUSED), CONVICTED),
        (1, (200, [TOKENS_REFUSED, "[DONE]"]), CONVICTED),
        (1, (429, {}), CONVICTED),
        (1, (400, {"error": {"param": "messages"}}), VOTE_LOST),
        (1, (500, {}), VOTE_LOST),
        (1, (200, [_answer(), "[DONE]"]), VOTE_LOST),
        (1, (200, [_answer(), USAGE]), VOTE_LOST),
        (0, (200, _answer(finish_reason="abort") | USAGE), CONVICTED),
        (0, (400, {"error": {"param": "messages"}}), None),
    ],
)
def test_a_validators_reply_is_read(scripted, length, reply, harm):
    answer = Answer(Host("executor", ""), chat(0), _positions(length))
    validator, ledger = scripted("validator", lambda *_: reply), Ledger()
    Gateway(ledger).replay(answer, validator, streamed=isinstance(reply[1], list))
    assert _harms(ledger) == [harm] * bool(harm)


class Miner:
    """Delivers `nonces[t]` at the clock's second `t`, of a window that lasts 3."""

    def __init__(self, nonces, value=0.5, url=str, vote=()):
        self.nonces, self.value, self.url, self.vote = nonces, value, url, vote

    def __call__(self, path, body):
        if path.endswith("/init/generate"):
            self.round = body
        elif path.endswith("/stop"):
            self.deliver(3)
        elif self.vote is not None:
            vote = {"n_mismatch": 0, "fraud_detected": False}
            vote |= {"n_total": len(body["nonces"])} | dict(self.vote)
            requests.post(f"{body['url']}/validated", json=body | vote)
        return 200, {}

    def deliver(self, second):
        vector = base64.b64encode(struct.pack("<12e", *[self.value] * 12)).decode()
        nonces = self.nonces.get(second, ())
        batch = {"artifacts": [{"nonce": n, "vector_b64": vector} for n in nonces]}
        if nonces:
            url = f"{self.url(self.round['url'])}/generated"
            requests.post(url, json=self.round | batch)


STEADY = {0: range(100), 2: range(100, 300)}
SLOW = {0: range(40), 2: range(300)}


def _epochs(scripted, executor, validator, count=1):
    hosts = [scripted("executor", executor), scripted("validator", validator)]
    ledger = Ledger()

    def seconds():
        """The clock is read at the start, and until it shows a third and the end."""
        for now in [0, 1, 3] * count:
            for miner in (executor, validator) if now else ():
                miner.deliver(now - 1)
            yield now

    with ApiNode(ledger, hosts, seconds().__next__) as node:
        for height in range(count):
            node.mine(round_ := Round("prefill", height, 8), 3, lambda: None)
            node.validate(round_, hosts[1:], lambda: None, patience=0)
    return _harms(ledger)


@pytest.mark.parametrize(
    ("executor", "harms"),
    [
        (Miner(STEADY), []),
        (Miner({0: range(60), 2: range(300)}), []),
        (Miner(SLOW), [("executor", Harm.SLOW_START)]),
        (Miner({0: [0] * 100, 2: range(300)}), [("executor", Harm.SLOW_START)]),
        (Miner({3: range(300)}), [MISSED]),
        (Miner(STEADY, url=lambda url: url.replace("%25", "%")), [MISSED]),
        (Miner({0: range(9), 2: [9, 2**31]}), [MISSED]),
        (Miner({0: range(9)}, value=math.inf), [MISSED, MISSED]),
    ],
    ids=["steady", "just", "slow", "repeats", "late", "path", "int32", "not finite"],
)
def test_a_window_is_counted(scripted, executor, harms):
    assert _epochs(scripted, executor, Miner(STEADY)) == harms


def test_a_second_slow_start_convicts(scripted):
    assert CONVICTED in _epochs(scripted, Miner(SLOW), Miner(STEADY), count=2)


@pytest.mark.parametrize(
    ("vote", "harm"),
    [
        ({"n_mismatch": 30}, None),
        ({"n_mismatch": 31, "fraud_detected": True}, CONVICTED),
        ({"n_total": 0}, CONVICTED),
        ({"n_mismatch": 28, "fraud_detected": True}, VOTE_LOST),
        ({"n_total": 199, "n_excluded": 1}, VOTE_LOST),
        ({"block_height": 99}, VOTE_LOST),
        (None, VOTE_LOST),
    ],
    ids=str,
)
def test_a_vote_is_counted(scripted, vote, harm):
    validator = Miner(STEADY, vote=vote)
    assert _epochs(scripted, Miner(STEADY), validator) == [harm] * bool(harm)
