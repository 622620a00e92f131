"""Where the features meet, on real servers."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from tests.support import checks
from tests.support.client import POW
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED, ONE_PROCESS, Server
from vllm.parity import states
from vllm.parity.client import Engine

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hello there"}]
PROFILE = {"VLLM_POC_PROFILE": "gonka"}
TERM = {"seed": 1, "sigma": 0.01}


def replay_of(server, num_tokens=4, **fields):
    tokens = [{"token": "70"}] * num_tokens
    body = {"model": server.model, "messages": MESSAGES, "logprobs": True}
    return body | {"enforced_tokens": {"tokens": tokens}} | fields


def status_of(reply):
    """An error event in a stream counts as its status."""
    lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    codes = [event["error"]["code"] for event in events if "error" in event]
    return codes[0] if codes else reply.status_code


def wait_for_requests(server, count):
    names = "vllm:num_requests_running", "vllm:num_requests_waiting"
    wait_until(lambda: sum(map(server.metric, names)) == count, 300)


@contextmanager
def exits_in_time(server, number, is_clean=True):
    """The block runs once the signal is sent."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.send_signal(number)
    deadline = time.monotonic() + 20
    yield
    assert (server.process.wait(deadline - time.monotonic()) == 0) == is_clean

    def is_alive(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, children)), 10)


def test_a_replay_on_perturbed_weights_gets_503(served):
    served.ok("/perturb", TERM)
    try:
        for stream in (False, True):
            reply = served.post(CHAT, replay_of(served, stream=stream))
            assert (status_of(reply), "perturbed" in reply.text) == (503, True)
        assert len(served.greedy(checks.PROMPT, 2)) == 2
    finally:
        served.ok("/reset")
    served.ok(CHAT, replay_of(served))


def test_a_replay_during_a_switch_gets_503(served):
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(served.greedy, checks.PROMPT, 1000)
        wait_for_requests(served, 1)
        switch = pool.submit(served.ok, "/reset")  # It waits for the chat.
        wait_until(
            lambda: "being switched" in served.post(CHAT, replay_of(served)).text
        )
        reply = served.post(CHAT, replay_of(served))
        served.ok("/abort_requests", {})
        chat.result(), switch.result()
    assert reply.status_code == 503


@pytest.mark.parametrize(
    ("halt", "undo"),
    [
        ("/pause", "/resume"),
        ("/pause?mode=keep", "/resume"),
        ("/sleep?level=0", "/wake_up"),
    ],
)
def test_a_halted_engine_refuses_a_round_and_a_waited_job(served, halt, undo):
    assert served.post(halt).ok
    try:
        for route in ("init/generate", "generate"):
            reply = served.post(f"{POW}/{route}", served.body(nonces=[1], wait=True))
            assert (reply.status_code, "paused" in reply.text) == (503, True)
        assert served.status()["status"] == "IDLE"
    finally:
        assert served.post(undo).ok
    assert len(served.generate([1])) == 1


def test_paritys_mining_leaves_other_clients_jobs_alone(served):
    engine = Engine("fork", served.url, "tml-key", 300, is_ours=True)
    engine.identify(served.model)
    theirs = served.enqueue(range(50_000))
    try:
        with states.mining(engine, 300) as wait_for_nonce:
            wait_for_nonce()
        assert served.poll(theirs)["status"] == "running"
    finally:
        served.stop()


def test_a_perturbation_has_a_body_limit(served):
    reply = served.post("/perturb", TERM | {"note": "x" * 2**20})
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, 413)


@pytest.fixture(scope="module")
def managed(tiny_model):
    env = PROFILE | INSPECTED | ONE_PROCESS | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    flags = "--enable-perturb", "--served-model-name=name"
    env |= {"VLLM_API_KEY": ""}
    with Server(tiny_model("qwen3"), *flags, env=env, host=None) as server:
        server.model = "name"
        yield server


def test_with_no_host_and_no_key_it_listens_on_loopback_and_says_so(managed):
    port = int(managed.url.rpartition(":")[2])
    sockets = psutil.Process(managed.process.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.laddr.port == port} == {"127.0.0.1"}
    assert "give --api-key, or on a private network --host 0.0.0.0" in managed.log


def test_a_web_page_cannot_stop_a_round(managed):
    page = {"Origin": "https://page.example", "Content-Type": "text/plain"}
    with managed.mining():
        assert managed.post(f"{POW}/stop", headers=page).status_code == 403
        assert managed.status()["status"] == "GENERATING"


def test_the_profile_takes_the_path_that_was_served(managed, tiny_model):
    assert managed.generate([1], model=tiny_model("qwen3")) == managed.generate([1])


@pytest.mark.parametrize(("top", "mode"), [("9", "raw"), ("0", "processed")])
def test_the_profile_guesses_a_replays_mode_and_names_it(managed, top, mode):
    claim = {"tokens": [{"token": "70", "top_tokens": [top] * 10}]}
    reply = managed.ok(CHAT, replay_of(managed, enforced_tokens=claim, top_k=1))
    assert reply["logprobs_mode"] == f"{mode}_logprobs"
    first = reply["choices"][0]["logprobs"]["content"][0]
    assert (first["logprob"] == -9999) == (mode == "processed")


def test_every_route_says_that_a_round_cut_it_short(managed):
    chat = {"model": "name", "messages": MESSAGES, "max_tokens": 900, "temperature": 0}
    response = {"model": "name", "input": "Hello", "max_output_tokens": 900}
    response |= {"temperature": 0, "ignore_eos": True}
    scoring = {"query": "Hello", "items": ["there"], "label_token_ids": [70, 71]}
    calls = {
        "response": ("/v1/responses", response),
        "response stream": ("/v1/responses", response | {"stream": True}),
        "message": ("/v1/messages", chat),
        "message stream": ("/v1/messages", chat | {"stream": True}),
        # The four above fill the engine, so those below are still waiting.
        "chat": (CHAT, chat),
        "invocation": ("/invocations", chat),
        "batch": (f"{CHAT}/batch", chat | {"messages": [MESSAGES]}),
        "scoring": ("/generative_scoring", {"model": "name"} | scoring),
    }
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = {}
        for name, call in calls.items():
            futures[name] = pool.submit(managed.post, *call)
            wait_for_requests(managed, len(futures))
        background = managed.ok("/v1/responses", response | {"background": True})
        wait_for_requests(managed, len(calls) + 1)
        with managed.mining():
            replies = {name: future.result() for name, future in futures.items()}

    stored = managed.get(f"/v1/responses/{background['id']}").json()
    assert stored["status"] == replies["response"].json()["status"] == "incomplete"
    assert "event: response.incomplete" in replies["response stream"].text
    assert "event: response.completed" not in replies["response stream"].text
    assert "event: error" in replies["message stream"].text
    for name in ("message", "scoring"):
        assert replies[name].status_code == 503
        assert "PoC generation is active" in replies[name].text
    for name in ("chat", "invocation", "batch"):
        assert replies[name].json()["choices"][0]["finish_reason"] == "abort"


def test_it_exits_during_a_long_switch_and_with_a_stalled_client(managed):
    """The last to use this server."""
    terms = [{"seed": seed, "sigma": 0.001} for seed in range(4096)]
    address = "127.0.0.1", int(managed.url.rpartition(":")[2])
    with socket.create_connection(address) as stalled, ThreadPoolExecutor() as pool:
        stalled.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n"
            b"Content-Type: application/json\r\n\r\n{"
        )
        url = f"{managed.url}/perturbation"
        switch = pool.submit(requests.put, url, json=terms, timeout=300)
        wait_until(
            lambda: "being switched" in managed.post(CHAT, replay_of(managed)).text
        )
        with exits_in_time(managed, signal.SIGTERM):
            assert switch.result().status_code == 503


@pytest.mark.slow
def test_it_exits_during_a_replay_under_pipeline_parallelism(tiny_model):
    # One pass would end before the signal came.
    flags = "--enable-replay", "--replay-mode=stepwise", "--pipeline-parallel-size=2"
    with Server(tiny_model("qwen3"), *flags) as server, ThreadPoolExecutor() as pool:
        replay = pool.submit(server.post, CHAT, replay_of(server, 900, max_tokens=901))
        wait_for_requests(server, 1)
        with exits_in_time(server, signal.SIGINT):
            assert replay.result().status_code >= 500


@pytest.mark.slow
def test_a_server_that_only_renders_starts_under_the_profile(tiny_model):
    model = tiny_model("qwen3")
    command = ["vllm", "launch", "render", model]
    with Server(model, command=command, env=PROFILE) as server:
        rendered = server.ok(f"{CHAT}/render", {"model": model, "messages": MESSAGES})
        assert rendered["token_ids"]
        with exits_in_time(server, signal.SIGINT):
            pass


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_exits_while_the_engine_is_still_starting(tiny_model, number):
    server = Server(tiny_model("qwen3"))

    def freeze_the_engine():
        """It then loads for ever, as a large model seems to."""
        if "EngineCore" not in server.log:
            return False
        children = psutil.Process(server.process.pid).children()
        cores = [child for child in children if "EngineCore" in child.name()]
        for core in cores:
            core.suspend()
        return cores

    server._is_up = freeze_the_engine
    with server, exits_in_time(server, number, is_clean=False):
        pass
