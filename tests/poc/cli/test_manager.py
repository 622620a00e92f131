"""The commands through a port that, like the node manager's, serves few routes."""

import json
from pathlib import Path

import pytest
import requests
from scipy.stats import binom

from tests.poc.cli.conftest import moved
from tests.support.client import POW
from vllm.poc import artifacts, seeds
from vllm.poc.cli import client

PREFIX = "/api/v1/inference/pow"
QUICK = ["--count=4", "--json", "--batch-sizes"]


def _reply(status, fields):
    reply = requests.Response()
    reply.status_code, reply._content = status, json.dumps(fields).encode()
    return reply


def is_taken(body):
    """The prefill scheme's `batch_size` must be absent, or a positive integer."""
    size = body.get("batch_size", 1)
    return type(size) is int and size >= (0 if body["params"].get("decode") else 1)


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
        if not is_taken(body):
            return _reply(422, {"detail": "batch_size"})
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
    return lambda **header: save("reference", vectors, **{"model": "model"} | header)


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


def test_the_commands_work_on_the_networks_engine(poc, node, faulty, reference):
    def as_the_network(path, body, reply):
        if path.endswith("/versions"):
            reply["vllm_version"] = "0.30.0"
        elif path == "/v1/completions":
            reply["choices"] = [{"text": "same"}]
        elif path.endswith("/generate") and not is_taken(body):
            return 422

    engine, mine = faulty(node, as_the_network), ["mine", "--model=model", "-o", "a"]
    for flags in [], ["--batch-size=0"], ["--no-round"]:
        assert poc(*mine, "--count=9", "--seq-len=24", *flags, on=engine).code == 0
    assert poc("validate", "a", on=engine).code == 0
    flags = ["--reference", reference(), "--dist-threshold=1.1", "--p-mismatch=0.1"]
    run = poc("selftest", *flags, *QUICK, 0, "--duration=0.01", on=engine)
    assert run.code == 0, run.out


@pytest.mark.parametrize(
    ("n_mismatch", "code"), [(15, 0), (16, 1), (27, 1), (30, 1), (32, 2)]
)
def test_a_preflight_passes_only_a_host_that_is_shown_to_be_safe(
    poc, manager, reference, n_mismatch, code
):
    flags = [f"--dist-threshold={1.0025 - n_mismatch / 200}", "--p-mismatch=0.1"]
    run = poc("selftest", "--reference", reference(), *flags, *QUICK, on=manager)
    found = run.json["reference"]
    assert (run.code, found["n_mismatch"]) == (code, n_mismatch)
    assert run.json["passed"] == [True, None, False][code]
    assert found["lowest_passing_threshold"] == pytest.approx(0.925, abs=0.001)
    assert found["fraud_chance"] == pytest.approx(binom.sf(30, 200, n_mismatch / 200))
    assert (found["highest_fraud_chance"] <= 0.05) == (code == 0)
    assert (found["nonces_to_decide"] > 0, "try" in found) == (code == 1, code > 0)
    assert "chat is not checked" in run.err


def test_two_nonces_give_no_verdict(poc, node, manager, save):
    file = save("few", node.generate(range(2)), model="model")
    run = poc(
        "selftest",
        "--reference",
        file,
        "--network=glm",
        "--count=4",
        "--batch-sizes",
        on=manager,
    )
    assert (run.code, "about 23 more nonces would decide" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("model", "stated", "applied"),
    [
        ("zai-org/GLM-5.3-Flash", 1.1, 0.44),
        ("zai-org/GLM-5.3-Flash", 0.3, 0.3),
        ("model", 1.1, 0.02),
    ],
)
def test_a_references_own_figures_never_loosen_the_test(
    poc, manager, reference, model, stated, applied
):
    test = {"dist_threshold": stated, "p_mismatch": 0.9, "fraud_threshold": 1e-9}
    flags = ["--reference", reference(model=model, stat_test=test), "--model=model"]
    run = poc("selftest", *flags, *QUICK, on=manager)
    assert (run.code, run.json["dist_threshold"]) == (2, applied)
    assert (run.json["p_mismatch"] <= 0.1, run.json["fraud_threshold"]) == (True, 0.01)


def test_a_reference_for_another_model_is_an_error(poc, manager, reference):
    flags = ["--reference", reference(model="zai-org/GLM-5.3-Flash")]
    run = poc("selftest", *flags, "--model=model", "--network=minimax", on=manager)
    run.assert_error("needs --network glm")
    poc("tune", "MiniMaxAI/MiniMax-M2.7", *flags).assert_error("different models")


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
