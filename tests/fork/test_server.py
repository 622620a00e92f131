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
from yarl import URL

from tests.gonka.release.gateway import assert_serves_what_the_gateway_passes
from tests.support import checks
from tests.support.client import POW
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED, ONE_PROCESS, SPAWNED, Server
from vllm.fork.commands.client import Client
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
        # Outside the profile, the operator's abort is a finish reason.
        assert len(chat.result()) < 1000
        switch.result()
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
    engine = Engine(Client(URL(served.url), "tml-key"), 300)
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
    env |= SPAWNED | {"VLLM_API_KEY": "", "VLLM_ENABLE_COHERE_API": "1"}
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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_a_stored_response_has_its_logprobs_each_time(managed, background, stream):
    def logprobs(response):
        found = response["output"][0]["content"][0]["logprobs"]
        return [(each["token"], len(each["top_logprobs"])) for each in found]

    def last_of(reply):
        return json.loads(reply.text.rpartition("data: ")[2])["response"]

    body = {"input": "Hello", "max_output_tokens": 20, "top_logprobs": 3}
    body |= {"temperature": 0, "include": ["message.output_text.logprobs"]}
    body["logit_bias"] = dict.fromkeys(range(32, 90), 50)
    expected = logprobs(managed.ok("/v1/responses", body | {"store": False}))
    assert len(expected) == 20
    body |= {"background": background, "stream": stream}
    reply = managed.post("/v1/responses", body)
    first = last_of(reply) if stream else reply.json()
    path = f"/v1/responses/{first['id']}"
    wait_until(lambda: managed.get(path).json()["output"])
    assert logprobs(managed.get(path).json()) == expected
    if stream or not background:
        assert logprobs(first) == expected
    if stream and background:
        assert logprobs(last_of(managed.get(f"{path}?stream=true"))) == expected
    whole = {"background": False, "stream": False}
    managed.ok("/v1/responses", {"previous_response_id": first["id"]} | body | whole)


def test_coheres_logprobs_are_chats(managed):
    body = {"model": "name", "messages": MESSAGES, "max_tokens": 20, "temperature": 0}
    body |= {"logprobs": True}
    [choice] = managed.ok(CHAT, body | {"return_token_ids": True})["choices"]
    found = managed.ok("/cohere/v2/chat", body)["logprobs"]
    assert [each["token_ids"] for each in found] == [[i] for i in choice["token_ids"]]
    assert [each["logprobs"][0] for each in found] == pytest.approx(
        [each["logprob"] for each in choice["logprobs"]["content"]], abs=1e-4
    )
    assert len(found) > 4
    assert (
        "message-end" in managed.post("/cohere/v2/chat", body | {"stream": True}).text
    )


def test_the_profile_serves_what_the_gateway_passes(managed):
    assert_serves_what_the_gateway_passes(managed)


def test_under_the_profile_a_dead_end_is_no_verdict_on_the_request(managed):
    body = {"messages": MESSAGES, "allowed_token_ids": [64]}
    for word in ("a", "aa"):  # The API server finds one, and the engine core the other.
        reply = managed.post(CHAT, body | {"bad_words": [word]})
        assert (reply.status_code, "No token satisfies" in reply.text) == (503, True)


LONG = {"model": "name", "max_tokens": 900, "ignore_eos": True}
LONG_CHAT = LONG | {"messages": MESSAGES}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
PREEMPTED = {"type": "poc_preempted", "param": None, "code": 503}


@contextmanager
def waiting(server, calls):
    """The block runs once the engine holds every call, and their replies follow it."""
    replies = {}
    with ThreadPoolExecutor(len(calls)) as pool:
        wait_for_requests(server, 0)
        futures = {name: pool.submit(server.post, *c) for name, c in calls.items()}
        count = sum(
            body.get("n", 1) * len(body.get("prompt", [""]))
            for _, body in calls.values()
        )
        wait_for_requests(server, count)
        yield replies
        replies |= {name: future.result() for name, future in futures.items()}


def assert_preempted(reply):
    if reply.headers["Content-Type"].startswith("text/event-stream"):
        *events, last, done = reply.text.split("data: ")[1:]
        assert done.strip() == "[DONE]"
        for event in map(json.loads, events):
            assert not event.get("usage")
            assert not any(choice["finish_reason"] for choice in event["choices"])
    else:
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        last = reply.text
    [error] = json.loads(last).values()
    assert "round aborted" in error.pop("message")
    assert error == PREEMPTED


def test_a_round_ends_the_gateways_calls_as_errors(managed):
    bodies = {CHAT: LONG_CHAT, "/v1/completions": LONG | {"prompt": ["Hi", "Hello"]}}
    calls = {
        (path, n, bool(stream)): (path, body | stream | {"n": n})
        for path, body in bodies.items()
        for n in (1, 3)
        for stream in ({}, STREAMED)
    }
    # With nothing forced, this is how a validator checks an empty answer.
    calls["check"] = CHAT, LONG_CHAT | STREAMED | {"logprobs": True, "seed": 1}
    calls["replay"] = CHAT, replay_of(managed, 900, replay_mode="stepwise") | STREAMED
    with waiting(managed, calls) as replies, managed.mining():
        pass
    for reply in replies.values():
        assert_preempted(reply)


def test_every_other_route_says_that_a_round_cut_it_short(managed):
    response = {"model": "name", "input": "Hello", "max_output_tokens": 900}
    response |= {"temperature": 0, "ignore_eos": True}
    # This route has no `ignore_eos`, but the model never ends its answer to this.
    message = LONG | {"messages": [{"role": "user", "content": "Count"}]}
    message["temperature"] = 0
    scoring = {"query": "Hello", "items": ["there"], "label_token_ids": [70, 71]}
    whole = {
        "response": ("/v1/responses", response),
        "message": ("/v1/messages", message),
        "invocation": ("/invocations", LONG_CHAT),
        "batch": (f"{CHAT}/batch", LONG | {"messages": [MESSAGES]}),
        "scoring": ("/generative_scoring", {"model": "name"} | scoring),
    }
    streams = {
        "response stream": ("/v1/responses", response | {"stream": True}),
        "message stream": ("/v1/messages", message | {"stream": True}),
    }
    with ThreadPoolExecutor(len(whole | streams)) as pool:
        futures = {}
        wait_for_requests(managed, 0)
        # The first four fill the engine, so the others are still waiting.
        for name, call in (streams | whole).items():
            futures[name] = pool.submit(managed.post, *call)
            wait_for_requests(managed, len(futures))
        background = managed.ok("/v1/responses", response | {"background": True})
        wait_for_requests(managed, len(futures) + 1)
        with managed.mining():
            replies = {name: future.result() for name, future in futures.items()}

    assert managed.get(f"/v1/responses/{background['id']}").json()["status"] == "failed"
    for name in whole:
        assert_preempted(replies[name])
    for name in streams:
        assert "event: error" in replies[name].text
        assert "event: response.completed" not in replies[name].text


def test_under_the_profile_the_operators_abort_is_an_error_too(managed):
    calls = {"whole": (CHAT, LONG_CHAT), "stream": (CHAT, LONG_CHAT | STREAMED)}
    with waiting(managed, calls) as replies:
        managed.ok("/abort_requests", {})
    assert list(map(status_of, replies.values())) == [503, 503]


def test_outside_it_an_aborted_response_is_incomplete(served):
    body = {"model": served.model, "input": "Hi", "max_output_tokens": 900}
    body |= {"ignore_eos": True}
    calls = {s: ("/v1/responses", body | {"stream": s}) for s in (False, True)}
    with waiting(served, calls) as replies:
        served.ok("/abort_requests", {})
    assert replies[False].json()["status"] == "incomplete"
    assert "event: response.incomplete" in replies[True].text


def test_a_refused_stream_leaves_one_line_in_the_log(served):
    before, body = served.log, LONG_CHAT | STREAMED | {"model": served.model}
    reply = served.post(CHAT, body | {"repetition_penalty": 1e31})
    assert (reply.status_code, "must be from" in reply.text) == (200, True)
    wait_until(lambda: "was refused" in served.log.removeprefix(before))
    assert "Traceback" not in served.log.removeprefix(before)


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
    server = Server(tiny_model("qwen3"), *flags, env=SPAWNED)
    with server, ThreadPoolExecutor() as pool:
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
    server = Server(tiny_model("qwen3"), env=SPAWNED)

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
