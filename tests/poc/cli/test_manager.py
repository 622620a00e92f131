"""The commands through a port that, like the node manager's, serves few routes."""

import json
from pathlib import Path

import pytest
import requests

from tests.poc.cli.conftest import moved
from tests.support.client import POW
from vllm.poc import artifacts, hardware, seeds
from vllm.poc.cli import client

PREFIX = "/api/v1/inference/pow"
QUICK = ["--count=4", "--batch-sizes", "--json"]


def _reply(status, fields):
    reply = requests.Response()
    reply.status_code, reply._content = status, json.dumps(fields).encode()
    return reply


class Manager:
    def __init__(self, replica):
        self.replica, self.headers = replica, {}

    def get(self, path):
        if path != f"{PREFIX}/status":
            return _reply(404, {"detail": "Not Found"})
        return _reply(200, {"status": self.replica.status()["status"]})

    def post(self, path, body):
        if path != f"{PREFIX}/generate":
            return _reply(404, {"detail": "Not Found"})
        reply = self.replica.post(f"{POW}/generate", body)
        return reply if reply.ok else _reply(reply.status_code, {"detail": reply.text})


@pytest.fixture
def manager(node, faulty):
    return faulty(Manager(node), lambda *_: None)


@pytest.fixture
def reference(node, save):
    """A file whose 200 nonces are 0.005, 0.010 and so on up to 1 from the server's."""
    found = [artifact["vector_b64"] for artifact in node.generate(range(200))]
    vectors = moved(artifacts.decode(found, 12), [(n + 1) / 200 for n in range(200)])
    return lambda **header: save("reference", vectors, model="model", **header)


def test_mining_and_validating_work_and_start_no_round(poc, manager):
    mine = ["mine", "-o", "a", "--count=9", "--seq-len=24"]
    poc(*mine, on=manager).assert_error("--model")
    poc(*mine, "--model=other", on=manager).assert_error("'model', not 'other'")
    assert poc(*mine, "--model=model", on=manager).code == 0
    run = poc("validate", "a", "--json", "--url", f"{manager.url}{PREFIX}/")
    assert (run.code, run.json["n_total"]) == (0, 9)
    assert not any("init" in path for path in manager.paths)


def test_jobs_stop_growing_before_the_manager_gives_up(monkeypatch):
    clock = iter([0, 10, 10, 21, 21, 42, 42, 63, 63, 84])
    monkeypatch.setattr(client.time, "perf_counter", lambda: next(clock))
    assert [*map(len, client.in_jobs(range(120), 8, 20))] == [8, 16, 32, 32, 32]


@pytest.mark.parametrize(("threshold", "code"), [(0.8675, 0), (0.8625, 2)])
def test_a_preflight_passes_up_to_the_networks_27_of_200(
    poc, manager, reference, threshold, code, monkeypatch
):
    monkeypatch.setattr(hardware, "has_gpu", lambda: False)
    test = {"dist_threshold": threshold, "p_mismatch": 0.1, "fraud_threshold": 0.05}
    run = poc("selftest", "--reference", reference(stat_test=test), *QUICK, on=manager)
    found = run.json["reference"]
    assert (run.code, found["n_mismatch"]) == (code, 28 if code else 27)
    assert found["lowest_passing_threshold"] == pytest.approx(0.865, abs=0.001)
    assert found["fraud_chance"] == pytest.approx(0.53 if code else 0.45, abs=0.01)
    assert found["flag_differences"] is None
    assert "chat is not checked" in run.err


def test_a_preflight_fails_a_server_that_would_abstain(poc, node, manager, reference):
    flags = ["--reference", reference(), "--dist-threshold=1.1", "--count=4"]
    node.engine.non_finite.add(seeds.pick_seed("block", "key", 50, 12))
    run = poc("selftest", *flags, "--batch-sizes", on=manager)
    assert (run.code, "1 gave no finite result" in run.out) == (2, True)


def test_the_commands_own_install_stands_for_the_server(
    poc, manager, reference, tmp_path, monkeypatch
):
    Path("nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    run = poc("selftest", "--reference", reference(), *QUICK, on=manager)
    assert (run.code, run.json["checks"]["flavour"]["passed"]) == (2, False)
