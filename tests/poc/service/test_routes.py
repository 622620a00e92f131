import json
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.client import POW
from tests.support.receiver import wait_until
from vllm.fork.access import Access, Use
from vllm.fork.bodies import MAX_BYTES
from vllm.poc.service import liveness
from vllm.poc.service.schemas import MAX_NONCES, RoundRequest
from vllm.version import __version__

NAN = float("nan")


def test_a_round_starts_reports_refuses_a_second_and_stops(node):
    stopped = {"status": "OK", "pow_status": {"status": "STOPPED"}}
    assert node.stop() == node.ok(f"{POW}/stop", {}) == stopped
    with node.mining(node_id=5, node_count=2) as reply:
        assert reply == {"status": "OK", "pow_status": {"status": "GENERATING"}}
        assert node.post(f"{POW}/init/generate", node.body()).status_code == 409
        wait_until(node.num_mined)
        status = node.status()
    assert status["status"] == "GENERATING"
    assert status["config"] == {
        "block_hash": "block",
        "block_height": 7,
        "public_key": "key",
        "node_id": 5,
        "node_count": 2,
        "group_id": 0,
        "n_groups": 1,
        "seq_len": 24,
        "k_dim": 12,
    }
    assert status["stats"].keys() == {"total_processed", "nonces_per_second"}
    assert node.status() == {"status": "IDLE", "config": None, "stats": None}


def test_a_new_round_can_follow_a_stop_at_once(node):
    node.engine.held = True
    for height in range(20):
        with node.mining(block_height=height):
            assert node.status()["config"]["block_height"] == height
    wait_until(lambda: not node.engine.requests)


@given(st.integers(1, 6), st.integers(1, 6))
def test_nodes_and_groups_share_out_every_nonce_once(node_count, n_groups):
    common = {"block_hash": "b", "block_height": 1, "public_key": "k"}
    common |= {"params": {"model": "m", "seq_len": 1}, "node_count": node_count}
    mined = [
        nonce
        for node_id in range(node_count)
        for group_id in range(n_groups)
        for nonce in RoundRequest(
            **common, node_id=node_id, group_id=group_id, n_groups=n_groups
        ).nonces()[:5]
    ]
    assert sorted(mined) == list(range(5 * node_count * n_groups))


def test_versions(node):
    assert node.get(f"{POW}/versions").json() == {
        "vllm_version": __version__,
        "gonka_poc_version": __version__.partition("+")[2],
        "poc_validation_inference": True,
    }


def test_null_is_absent_and_unknown_keys_outside_params_are_ignored(node):
    optional = [
        "batch_size",
        "url",
        "poc_stronger_rng",
        "validation",
        "stat_test",
        "k_dim",
    ]
    plain = node.generate([1])
    assert (
        node.generate([1], **dict.fromkeys(optional), future=1, model="alias") == plain
    )
    assert node.validate(plain, stat_test={"p_mismatch": None})["n_mismatch"] == 0
    with node.mining(group_id=None, n_groups=None):
        assert node.status()["config"]["n_groups"] == 1


@pytest.mark.parametrize("route", ["generate", "init/generate"])
def test_another_model_or_an_unpinned_shape_is_409(serve, route):
    node = serve(seq_len=24, k_dim=12)
    reply = node.post(f"{POW}/{route}", node.body(nonces=[1], model="other", k_dim=8))
    assert reply.status_code == 409
    assert reply.json()["detail"] == {
        "error": "params mismatch",
        "fields": ["model", "k_dim"],
        "requested": {"model": "other", "seq_len": 24, "k_dim": 8},
        "deployed": {"model": "model", "seq_len": 24, "k_dim": 12},
    }
    reply = node.post(f"{POW}/{route}", node.body(nonces=[1], seq_len=25))
    assert reply.json()["detail"]["fields"] == ["seq_len"]
    assert node.post(f"{POW}/{route}", node.body(nonces=[1])).status_code == 200


BAD_ANYWHERE = [
    ("block_hash", ["", "x" * 513, 5, None]),
    ("public_key", ["", "x" * 513]),
    ("block_height", [-1, 2**63]),
    ("node_id", [-1, 2**31]),
    ("node_count", [0, -1, True]),
    ("batch_size", [-1, 1.5]),
    ("seq_len", [0, -1, 2048, 10**30, "8"]),
    ("k_dim", [0, 33, 65]),
    ("params", [{"model": "model", "seq_len": 8, "extra": None}, [], None]),
    ("url", ["file:///etc/passwd", "http://127.0.0.1/" + "x" * 2048]),
    ("poc_stronger_rng", ["yes"]),
]
BAD_BY_ROUTE = {
    "init/generate": [("n_groups", [0]), ("group_id", [-1, 1])],
    "generate": [
        (
            "nonces",
            [[], [1, 1], [-1], [2**31], [1.5], "1", list(range(MAX_NONCES + 1))],
        ),
        ("validation", [{}, {"artifacts": []}, {"artifacts": [{"nonce": 1}] * 2}]),
        ("validation", [{"artifacts": [{"nonce": 2, "vector_b64": ""}]}]),
        ("stat_test", [{"dist_threshold": x} for x in (NAN, float("inf"), -1)]),
        (
            "stat_test",
            [{"p_mismatch": 1.1}, {"p_mismatch": NAN}, {"fraud_threshold": -0.1}],
        ),
    ],
}


@pytest.mark.parametrize("route", BAD_BY_ROUTE)
def test_a_bad_field_is_a_400_that_names_it(node, route):
    for field, values in BAD_ANYWHERE + BAD_BY_ROUTE[route]:
        for value in values:
            body = json.dumps(node.body(**{"nonces": [1], field: value}))
            reply = node.post(f"{POW}/{route}", data=body)
            assert reply.status_code == 400, body[:300]
            assert field in reply.json()["detail"]
    assert node.metric("vllm:poc_nonces_total") == 0


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"url":"\\ud800"}']
)
def test_a_body_that_is_no_object_is_400(node, data):
    reply = node.post(f"{POW}/generate", data=data)
    assert (reply.status_code, reply.json()["detail"][:5]) == (400, "body:")


def test_a_huge_body_is_413_even_in_chunks(node):
    chunks = (b" " * (1 << 20) for _ in range((MAX_BYTES >> 20) + 1))
    assert node.post(f"{POW}/generate", data=chunks).status_code == 413


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["artifacts", "nonce", "p_mismatch"]), inner)
    ),
    max_leaves=5,
)
FIELDS = [name for name, _ in BAD_ANYWHERE + BAD_BY_ROUTE["generate"] if name != "url"]


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(changes=st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_any_request_is_refused_or_runs(node, changes):
    body = json.dumps(node.body(**{"nonces": [1], "wait": True} | changes))
    assert node.post(f"{POW}/generate", data=body).status_code in (200, 400)


@pytest.mark.parametrize(
    ("batch_size", "in_flight"), [(None, 32), (3, 3), (0, 64), (10**30, 64)]
)
def test_batch_size_is_a_bounded_hint(node, batch_size, in_flight):
    node.engine.held = True
    with node.mining(batch_size=batch_size):
        wait_until(lambda: node.engine.requests)
        node.status()  # The event loop has now run past the submissions.
        assert len(node.engine.requests) == in_flight


@pytest.mark.parametrize("fault", ["aborting", "errored"])
def test_chat_comes_back_however_a_round_fails(serve, fault):
    node = serve(priority="poc")
    node.ok(f"{POW}/init/generate", node.body())
    assert node.post("/v1/completions").status_code == 503
    with pytest.raises(Exception, match="poc_generation_active"):
        Access.of(node.engine).check(Use.INFERENCE)
    setattr(node.engine, fault, True)
    wait_until(lambda: node.status()["status"] == "IDLE")
    assert node.post("/v1/completions").status_code == 200
    assert Access.of(node.engine).check(Use.INFERENCE)


def test_a_lost_worker_ends_the_round_and_a_slow_one_does_not(serve, monkeypatch, log):
    monkeypatch.setattr(liveness, "TICK_SECONDS", 0.05)
    node = serve()
    node.engine.held = True
    node.ok(f"{POW}/init/generate", node.body())
    time.sleep(40 * liveness.TICK_SECONDS)
    assert node.status()["status"] == "GENERATING"
    node.engine.beacon.socket.close()
    wait_until(lambda: node.status()["status"] == "IDLE")
    assert "rank 0 no longer answers" in log()
    assert node.post(f"{POW}/init/generate", node.body()).status_code == 503


def test_users_text_cannot_forge_a_log_line(node, log):
    with node.mining(public_key="key\nERROR forged \x1b[31m"):
        assert r"key\nERROR forged \x1b[31m" in log()
