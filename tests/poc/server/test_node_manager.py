"""A server started, driven and stopped as the network's node manager does it."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.gonka.test_profile import IMAGE_FLAGS, IMAGE_VARIABLES
from tests.support import checks
from tests.support.client import POW
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until
from tests.support.server import ONE_PROCESS, SMALL, SPAWNED, Server

INFERENCE_ROUTES = [
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/invocations",
    "/generative_scoring",
]


def managed(model, module="vllm.poc.mlnode", **env):
    command = ["python", "-m", module, "--model", model, *SMALL, *IMAGE_FLAGS]
    command += ["--scheduling-policy", "priority"]
    env |= IMAGE_VARIABLES | {"POC_CALLBACK_INTERVAL_SEC": "600"}
    return Server(model, command=command, env=ONE_PROCESS | SPAWNED | env)


@pytest.fixture(scope="module")
def server(tiny_model):
    with managed(tiny_model("llama"), VLLM_KEEP_ALIVE_ON_ENGINE_DEATH="1") as running:
        yield running


def test_the_old_runners_variable_is_dropped_with_a_warning(server):
    assert "Ignoring VLLM_USE_V2_MODEL_RUNNER='0'" in server.log


def test_a_round_aborts_chat_and_turns_it_away_until_it_ends(server, tiny_model):
    body = server.completion(checks.PROMPT, 1000, n=3, temperature=1, seed=0)
    with ThreadPoolExecutor(1) as pool:
        chat = pool.submit(server.post, "/v1/completions", body)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
        with server.mining():
            assert chat.result().json()["error"]["type"] == "poc_preempted"
            for path in INFERENCE_ROUTES:
                reply = server.post(path, body)
                assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
                assert reply.json()["error"] == "poc_generation_active"
            assert server.get("/health").ok
            assert server.get("/v1/models").ok
            assert server.ok("/tokenize", {"prompt": "hi"})["count"] == 2
    expected = Oracle(tiny_model("llama")).greedy(checks.PROMPT, 6)
    assert server.greedy(checks.PROMPT, 6) == expected


def test_chat_that_was_still_uploading_as_a_round_began_is_turned_away_too(server):
    with ExitStack() as stack:

        def upload():
            yield b" "
            server.get("/health")  # By now the request is past the HTTP gate.
            stack.enter_context(server.mining())
            yield json.dumps(server.completion(checks.PROMPT, 2)).encode()

        headers = {"Content-Type": "application/json"}
        reply = server.post("/v1/completions", data=upload(), headers=headers)
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert reply.json()["error"] == "poc_generation_active"


def test_chat_comes_back_when_a_round_ends_by_itself(server):
    server.ok(f"{POW}/init/generate", server.body(node_id=2**31 - 3))
    wait_until(lambda: server.status()["status"] == "IDLE")
    assert len(server.greedy(checks.PROMPT, 2)) == 2


def test_validation_gets_its_share_of_a_full_engine_and_aborts_no_chat(server):
    artifacts = server.generate(range(6))
    body = server.completion([checks.PROMPT] * 16, 200)
    with ThreadPoolExecutor(1) as pool:
        chat = pool.submit(server.ok, "/v1/completions", body)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") > 0)
        verdict = server.result(server.validate(artifacts, wait=False)["request_id"])
        assert not chat.done()
        assert (verdict["n_total"], verdict["n_mismatch"]) == (6, 0)
        assert {choice["finish_reason"] for choice in chat.result()["choices"]} == {
            "length"
        }


def test_sigint_during_a_round_delivers_and_exits_and_a_restart_validates(
    server, tiny_model, receiver
):
    # Upstream's module with the profile, as hosts may also start it.
    module = "vllm.entrypoints.openai.api_server"
    first = managed(tiny_model("llama"), module, VLLM_POC_PROFILE="gonka")
    with first, ThreadPoolExecutor(1) as pool:
        first.ok(f"{POW}/init/generate", first.body(url=receiver.url))
        body = first.body(nonces=list(range(50_000)), wait=True)
        waited = pool.submit(first.post, f"{POW}/generate", body)
        wait_until(lambda: first.metric("vllm:poc_queued_nonces"))
        wait_until(lambda: first.num_mined() >= 5)
        start = time.monotonic()
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(30) == 0
        assert time.monotonic() - start < 10
        assert waited.result().status_code == 503
        assert "ERROR" not in first.log
    verdict = server.validate(receiver.artifacts()[:5])
    assert (verdict["n_total"], verdict["n_mismatch"]) == (5, 0)


def test_when_the_engine_dies_jobs_fail_with_the_cause(server):
    """Last in this file, since it uses up the server."""
    running, queued = server.enqueue(range(50_000)), server.enqueue([1])
    wait_until(lambda: server.poll(running)["status"] == "running")
    children = psutil.Process(server.process.pid).children()
    [core] = [child for child in children if "EngineCore" in child.name()]
    core.kill()
    for request_id in (running, queued):
        result = server.result(request_id)
        assert result["status"] == "failed"
        assert "the engine has died" in result["error"]
    assert server.post(f"{POW}/init/generate", server.body()).status_code == 503
