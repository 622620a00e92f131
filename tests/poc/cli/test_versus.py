"""`vllm poc versus`. A proxy before the real server plays the other engine."""

import asyncio
import threading
import time
from argparse import Namespace

import pytest
from yarl import URL

from tests.poc.cli.test_manager import Manager, is_taken
from tests.support.receiver import wait_until
from vllm.poc.cli import versus, windows
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.recording import Challenge

CHAT = "/v1/chat/completions"
QUICK = ["--sample=25", "--p-mismatch=0.1", "--chats=6", "--chat-tokens=4", "--json"]
QUICK += ["--seq-len=8"]


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr(versus, "_WARM_UP_NONCES", 2)


@pytest.fixture
def against(poc, served, faulty):
    """The old server is as strict and as silent as the network's engine."""

    def run(*flags, fault=lambda *_: None):
        def as_the_network(path, body, reply):
            if path.endswith("/versions"):
                reply["vllm_version"] = "0.30.0"
            elif path == "/v1/poc/launch":
                return 404
            elif path.endswith("/generate") and not is_taken(body):
                return 422
            reply.pop("logprobs_mode", None)
            return fault(path, body, reply)

        old = faulty(served, as_the_network)
        return poc("versus", old.url, served.url, "--api-key=tml-key", *QUICK, *flags)

    return run


def failed(run):
    return [name for name, check in run.json["checks"].items() if not check["passed"]]


@pytest.mark.parametrize("scheme", [[], ["--decode", "--max-tokens=3"]], ids=str)
def test_equal_servers_pass_and_are_left_idle(against, served, scheme):
    run = against(*scheme, "--round", "--duration=2", "--min-ratio=0")
    assert (run.code, len(run.json["checks"]), failed(run)) == (0, 5, []), run.out
    assert min(run.json[name]["paid_nonces"] for name in ("old", "new")) > 0
    assert run.json["old"]["version"] == "0.30.0"
    assert served.status()["status"] == "IDLE"


def other_logprobs(path, body, reply):
    if path == CHAT and "enforced_tokens" not in body:
        for position in reply["choices"][0]["logprobs"]["content"]:
            for entry in position["top_logprobs"]:
                entry["logprob"] *= 1e3


def short_replays(path, body, reply):
    if path == CHAT and "enforced_tokens" in body:
        reply["choices"][0]["logprobs"]["content"].pop()


def refused_replays(path, body, reply):
    if path == CHAT and "enforced_tokens" in body:
        reply["error"] = {"param": "enforced_tokens"}
        return 400


def swapped_artifacts(path, body, reply):
    for artifact in reply.get("artifacts", ()):
        artifact["vector_b64"] = reply["artifacts"][0]["vector_b64"]


def accusations(path, body, reply):
    if "n_mismatch" in reply:
        reply["n_mismatch"] = reply["n_total"] // 2


def abstentions(path, body, reply):
    if "n_mismatch" in reply:
        reply["n_total"] -= 1


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (other_logprobs, "new_replays_old"),
        (short_replays, "old_replays_new"),
        (refused_replays, "old_replays_new"),
        (swapped_artifacts, "new_validates_old"),
        (accusations, "old_validates_new"),
        (abstentions, "old_validates_new"),
    ],
)
def test_a_fault_fails_its_own_check(against, fault, check):
    flags = ["--no-round", "--network=glm", "--chats=2", "--chat-tokens=16"]
    run = against(*flags, fault=fault)
    assert (run.code, failed(run)) == (2, [check]), run.out


def test_too_few_nonces_give_no_verdict(against):
    run = against("--no-round", "--sample=2", "--chats=1")
    assert (run.code, "23 more nonces" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "early", "passed"),
    [(100, 98, 30, True), (100, 97, 30, False), (100, 200, 30, False), (0, 9, 3, None)],
)
def test_the_new_server_must_be_paid_as_much_and_early(old, new, early, passed):
    old, new = (windows.Payout(185, dict.fromkeys(range(n)), early) for n in (old, new))
    args = Namespace(min_ratio=0.98)
    assert versus._earnings(args, old, new).passed is passed


def test_a_mistake_is_named_before_any_round(poc, against, node, faulty):
    def as_text(path, body, reply):
        if path == CHAT:
            reply["choices"][0]["logprobs"]["content"][0]["token"] = "Hello"

    against("--round", fault=as_text).assert_error("token id", "VLLM_POC_PROFILE")
    against().assert_error("has answered chat", "--round")
    poc("versus", node.url, f"{node.url}/v1").assert_error("the same server")
    manager = faulty(Manager(node), lambda *_: None)
    poc("versus", manager.url, node.url).assert_error("a replica's own port")


def test_only_what_arrives_inside_the_window_is_paid(serve):
    def measure(node, seconds):
        client = PocClient(URL(node.url), None)
        return asyncio.run(
            windows.measure(client, Challenge("model", "b", "k", 8), seconds)
        )

    rare = serve(callback_interval=600)
    assert measure(rare, 0.5).paid == {}
    assert rare.metric("vllm:poc_nonces_total") > 0

    late = serve()
    late.engine.held = True

    def release_later():
        wait_until(lambda: late.engine.requests)
        time.sleep(1.5)
        late.engine.held = False

    threading.Thread(target=release_later).start()
    window = measure(late, 3)
    assert (window.num_early, len(window.paid) > 0) == (0, True)
