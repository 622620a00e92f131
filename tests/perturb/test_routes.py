"""The routes, on the shared servers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.perturb import checkpoints
from tests.perturb.client import PROMPT, checksums, complete, put, versions
from tests.support.client import POW
from tests.support.data import ROOT
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until

A = {"seed": 1, "sigma": 0.05}
B = {"seed": 2**64 - 1, "sigma": 0.01, "negate": True}


def test_the_served_model_is_the_perturbed_checkpoint(each_runner, tmp_path):
    server = each_runner
    before, tokens = checksums(server), server.greedy(PROMPT, 2)
    reply = server.ok("/perturb", A)
    tensors = checkpoints.read(server.model)
    assert reply.items() >= (A | {"status": "ok", "tensors_skipped": 0}).items()
    assert reply["tensors_touched"] == len(tensors)
    assert reply["changed_share"] > 0.99

    expected = checkpoints.perturbed(tensors, [(1, 0.05)])
    oracle = Oracle(checkpoints.rewrite(server.model, tmp_path / "expected", expected))
    [choice] = complete(server, 2)
    assert choice["token_ids"] == oracle.greedy(PROMPT, 2) != tokens
    assert versions(choice) == [reply["weight_version"]]
    assert server.get("/weight_info").json() == {"weight_version": versions(choice)[0]}

    assert server.ok("/restore", A).items() >= (A | {"status": "ok"}).items()
    assert checksums(server) == before
    assert server.get("/weight_info").json() == {"weight_version": "default"}


def test_calls_stack_and_come_off_in_any_order(server):
    base = checksums(server)
    put(server, [B])
    only_b = checksums(server)
    put(server, [A, B])
    both = checksums(server)
    assert server.ok("/reset")["status"] == "ok"
    assert checksums(server) == base

    for term in (A, B):
        server.ok("/perturb", term)
    assert server.get("/perturbation").json() == [A, B]
    assert checksums(server) == both
    for never in (A | {"negate": True}, A | {"sigma": 0.06}, A | {"seed": 3}):
        assert server.post("/restore", never).status_code == 409
    server.ok("/restore", A)
    assert checksums(server) == only_b != both
    assert server.post("/restore", A).status_code == 409


def test_opposite_terms_cancel_and_a_put_can_be_repeated(server):
    assert put(server, [A, A | {"negate": True}])["changed_share"] == 0
    once = put(server, [A])["weight_version"], checksums(server)
    assert (put(server, [A])["weight_version"], checksums(server)) == once


@pytest.mark.parametrize(
    "body",
    [
        '{"seed": 1, "sigma": NaN}',
        '{"seed": 1, "sigma": Infinity}',
        '{"seed": 1, "sigma": -0.1}',
        '{"seed": 1, "sigma": 1e39}',
        '{"seed": -1, "sigma": 1}',
        '{"seed": 18446744073709551616, "sigma": 1}',
        '{"seed": 1.5, "sigma": 1}',
        '{"seed": true, "sigma": 1}',
        '{"seed": 1}',
        '{"seed": 1, "sigma": 1, "negated": true}',
        "{",
    ],
)
def test_a_bad_term_gets_400(server, body):
    headers = server.headers | {"Content-Type": "application/json"}
    for method, path, text in [
        ("POST", "/perturb", body),
        ("POST", "/restore", body),
        ("PUT", "/perturbation", f"[{body}]"),
    ]:
        reply = requests.request(method, server.url + path, data=text, headers=headers)
        assert reply.status_code == 400, reply.text
    assert server.get("/perturbation").json() == []


def test_a_list_has_a_limit(server):
    assert "4096" in put(server, [A] * 4097, 400)["error"]["message"]


def test_every_route_needs_the_key(server):
    for path in ("/perturb", "/restore", "/store_base", "/reset", "/commit"):
        assert server.post(path, A, headers={}).status_code == 401
    assert requests.put(f"{server.url}/perturbation", json=[]).status_code == 401
    for path in ("/perturbation", "/perturbation/recipe", "/perturbation/tensors"):
        assert requests.get(server.url + path).status_code == 401


def test_no_request_sees_two_sets_of_weights(server):
    expected = {}
    for terms in ([A], []):
        version = put(server, terms)["weight_version"]
        expected[version] = complete(server, 12)[0]["token_ids"]
    is_switching, seen = True, set()

    def keep_asking(n):
        # Upstream takes `n > 1` only when sampling, so leave it one token to pick.
        while is_switching:
            for choice in complete(server, 12, n=n, temperature=1, top_k=1):
                [version] = versions(choice)
                assert choice["token_ids"] == expected[version]
                seen.add(version)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, n) for n in (1, 1, 2)]
        try:
            for terms in [[A], []] * 3:
                version = put(server, terms)["weight_version"]
                seen.clear()
                wait_until(
                    lambda v=version: v in seen or any(c.done() for c in clients)
                )
        finally:
            is_switching = False
    for client in clients:
        client.result()


def test_a_switch_waits_for_a_whole_beam_search(server):
    def search():
        [choice] = complete(server, 40, use_beam_search=True)
        return choice["token_ids"]

    expected, before = search(), server.metric("vllm:request_success_total")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(search)
        wait_until(lambda: server.metric("vllm:request_success_total") > before)
        put(server, [A])
        assert running.result() == expected
    assert search() != expected


def test_a_callers_pause_is_kept(server):
    server.ok("/pause?mode=wait")
    server.ok("/perturb", A)
    assert server.get("/is_paused").json() == {"is_paused": True}


def test_a_switch_waits_for_requests_that_a_pause_lets_finish(server):
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(complete, server, 900)
        wait_until(lambda: server.metric("vllm:num_requests_running"))
        pausing = pool.submit(server.ok, "/pause?mode=wait")
        wait_until(lambda: server.get("/is_paused").json()["is_paused"])
        assert not running.done()
        server.ok("/perturb", A)
        pausing.result()
        assert versions(running.result()[0]) == ["default"]


def test_requests_frozen_by_a_pause_keep_their_weights(server):
    body = server.completion(PROMPT, 900, stream=True)
    with server.post("/v1/completions", body, stream=True) as stream:
        lines = stream.iter_lines()
        next(lines)
        server.ok("/pause?mode=keep")
        assert "1 requests part-way" in put(server, [A], 409)["error"]["message"]


def test_no_switch_during_a_round_or_a_job(server):
    with server.mining():
        for path in ("/perturb", "/reset", "/store_base"):
            assert server.post(path, A).status_code == 409
        assert server.post("/commit", {"terms": [A]}).status_code == 409
    server.enqueue(range(50_000))
    put(server, [A], 409)
    assert server.get("/perturbation").json() == []


def test_perturbed_weights_generate_but_neither_mine_nor_validate(server):
    honest = server.ok(f"{POW}/generate", server.body(nonces=[0, 1], wait=True))
    assert "weight_version" not in honest
    version = server.ok("/perturb", A)["weight_version"]

    validation = {"nonces": [0, 1], "validation": {"artifacts": honest["artifacts"]}}
    for path, fields in [
        ("init/generate", {}),
        ("generate", validation),
        ("generate", validation | {"wait": True}),
    ]:
        reply = server.post(f"{POW}/{path}", server.body(**fields))
        assert (reply.status_code, version in reply.text) == (409, True)
    forged = server.result(server.enqueue([0, 1]))
    assert forged["weight_version"] == version

    server.ok("/reset")
    assert server.validate(forged["artifacts"])["n_mismatch"] == 2
    assert server.validate(honest["artifacts"])["n_mismatch"] == 0


def test_the_example_searches_and_leaves_the_server_as_it_was(server):
    put(server, [B])
    command = [sys.executable, ROOT / "examples/random_search.py", server.url]
    options = ["--api-key=tml-key", "--seeds=3", "--questions=2"]
    done = subprocess.run(command + options, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3/3" in done.stderr
    assert done.stdout.count("seed ") >= 3
    assert server.get("/perturbation").json() == [B]
