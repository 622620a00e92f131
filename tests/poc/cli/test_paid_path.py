"""The self-test's round, replicas and cards, on pretend engines."""

import pytest
import torch

from tests.support.client import POW
from vllm.poc.cli import paid_path

ROUND = f"{POW}/init/generate"


@pytest.fixture
def replica(serve, faulty):
    """Starts a server that tells of its launch, and answers chat."""

    def start(device="cpu", profile=True, told=None, fault=None, **settings):
        def tell(path, body, reply):
            if path == "/v1/poc/launch":
                reply.update(device=device, has_gpu=False, profile=profile, given=[])
                reply["settings"] = {"port": proxy.server_port} | (told or {})
                return 200
            if path == "/v1/completions":
                reply["choices"] = [{"text": "same"}]
            return fault and fault(path, body, reply)

        node = serve(**settings)
        proxy = faulty(node, tell)
        proxy.node = node
        return proxy

    return start


@pytest.fixture
def selftest(poc, node, save):
    file = save("reference", node.generate(range(30)), model="model")
    flags = "--reference", file, "--p-mismatch=0.1", "--count=4", "--json"
    return lambda on, *more: poc("selftest", *flags, "--batch-sizes", *more, on=on)


def test_a_fresh_server_runs_a_round_and_is_left_idle(selftest, replica):
    run = selftest(server := replica())
    assert (run.code, run.json["checks"]["round"]["passed"]) == (0, True)
    assert server.node.status()["status"] == "IDLE"


def test_a_round_that_is_refused_is_no_pass(selftest, replica):
    run = selftest(replica(callback_allowed_hosts=["127.0.0.1:1"]))
    assert (run.code, run.json["passed"]) == (1, None)
    assert "allowed-hosts" in run.json["checks"]["round"]["evidence"]


def test_a_round_whose_artifacts_are_wrong_fails(selftest, replica):
    def break_the_round(path, body, reply):
        if path == ROUND:
            server.node.engine.faults["fast"] = lambda nonce, values: -values
        elif path.endswith("/stop"):
            server.node.engine.faults.clear()

    run = selftest(server := replica(fault=break_the_round), "--count=64")
    failed = [name for name, check in run.json["checks"].items() if not check["passed"]]
    assert (run.code, failed) == (2, ["round"])


def test_a_server_in_service_gets_a_round_only_if_asked(selftest, replica, monkeypatch):
    behind_a_proxy = replica(told={"port": 5001})
    assert "round" not in selftest(behind_a_proxy).json["checks"]
    # A pretend engine counts only nonces, so those stand for its chat.
    monkeypatch.setattr(paid_path, "_CHATS_METRIC", "vllm:poc_nonces_total")
    (busy := replica()).node.generate([0])
    assert "round" not in selftest(busy).json["checks"]
    assert ROUND not in busy.paths + behind_a_proxy.paths
    assert selftest(busy, "--round").json["checks"]["round"]["passed"]


def test_every_card_must_be_checked_and_every_replica_pass(
    selftest, replica, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    first, second = (replica("cuda", told={"tensor_parallel_size": 2}) for _ in "ab")
    run = selftest(first)
    assert (run.code, run.json["checks"]["cards"]["passed"]) == (1, None)
    assert selftest(first, "--replicas", second.url).code == 0
    assert ROUND in second.paths
    second.node.engine.faults["fast"] = lambda nonce, values: -values
    run = selftest(first, "--replicas", second.url)
    assert (run.code, run.json["replicas"][0]["passed"]) == (2, False)
