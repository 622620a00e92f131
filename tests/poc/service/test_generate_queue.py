from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import POW
from tests.support.receiver import wait_until
from vllm.poc import seeds


def break_nonces(node, *nonces):
    node.engine.non_finite = {seeds.pick_seed("block", "key", n, 12) for n in nonces}


def test_a_queued_job_gives_what_a_waited_one_does_in_the_order_asked(node):
    nonces = [9, 2, 70, 0]
    reply = node.ok(f"{POW}/generate", node.body(nonces=nonces))
    request_id = reply["request_id"]
    assert reply == {"status": "queued", "request_id": request_id, "queued_count": 4}
    artifacts = [node.generate([nonce])[0] for nonce in nonces]
    assert node.result(request_id) == {
        "status": "completed",
        "request_id": request_id,
        "artifacts": artifacts,
        "encoding": {"dtype": "f16", "k_dim": 12, "endian": "le"},
    }


def test_a_validation_pairs_artifacts_by_nonce_and_applies_the_callers_test(node):
    artifacts = node.generate(range(4))
    artifacts[1] = {"nonce": 1, "vector_b64": None}
    body = node.body(
        nonces=[3, 2, 1, 0], wait=True, validation={"artifacts": artifacts}
    )
    verdict = node.ok(f"{POW}/generate", body | {"stat_test": {"p_mismatch": 0.5}})
    assert verdict == {
        "status": "completed",
        "request_id": verdict["request_id"],
        "n_total": 4,
        "n_mismatch": 1,
        "mismatch_nonces": [1],
        "p_value": 15 / 16,
        "fraud_detected": False,
        "n_excluded": 0,
        "excluded_nonces": [],
    }
    assert node.ok(f"{POW}/generate", body)["fraud_detected"] is True


def test_jobs_run_in_order_and_the_queue_is_bounded(serve, receiver):
    node = serve(max_queued_nonces=10, callback_max_concurrent=1)
    node.engine.held = True
    ids = [node.enqueue(range(count), url=receiver.url) for count in (6, 3, 1)]
    assert [node.poll(i)["status"] for i in ids] == ["running", "queued", "queued"]
    assert node.metric("vllm:poc_queued_nonces") == 10
    for wait in (False, True):
        assert (
            node.post(f"{POW}/generate", node.body(nonces=[1], wait=wait)).status_code
            == 429
        )
    node.engine.held = False
    wait_until(lambda: len(receiver.posts) == 3)
    assert [post.body["request_id"] for post in receiver.posts] == ids
    assert node.result(node.enqueue(range(10)))["status"] == "completed"


def test_a_queued_job_waits_for_the_round_to_end(node):
    node.engine.held = True
    node.ok(f"{POW}/init/generate", node.body(node_id=2**31 - 2))
    request_id = node.enqueue([1])
    assert node.poll(request_id)["status"] == "queued"
    assert len(node.engine.requests) == 2
    node.engine.held = False
    assert node.result(request_id)["status"] == "completed"


def test_stop_cancels_every_job_and_frees_the_engine(node, receiver):
    node.engine.held = True
    ids = [node.enqueue([1, 2], url=receiver.url) for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(
            node.post, f"{POW}/generate", node.body(nonces=[1], wait=True)
        )
        wait_until(lambda: len(node.engine.requests) == 3)
        node.stop()
        assert waited.result().status_code == 409
    assert [node.poll(i) for i in ids] == [
        {"status": "cancelled", "request_id": i} for i in ids
    ]
    assert node.engine.requests == {}
    assert node.metric("vllm:poc_queued_nonces") == 0
    assert receiver.posts == []


def test_results_expire(serve):
    node = serve(result_ttl=2)
    assert node.get(f"{POW}/generate/unknown").status_code == 404
    request_id = node.enqueue([1])
    assert node.result(request_id)["status"] == "completed"
    wait_until(lambda: node.get(f"{POW}/generate/{request_id}").status_code == 404)


def test_stored_results_are_bounded_in_bytes(serve, receiver):
    node = serve(max_result_bytes=8000)
    ids = [node.result(node.enqueue(range(50)))["request_id"] for _ in range(3)]
    assert [node.get(f"{POW}/generate/{i}").status_code for i in ids] == [404, 200, 200]
    too_large = node.result(node.enqueue(range(500), url=receiver.url))
    assert "--poc-max-result-bytes" in too_large["error"]
    wait_until(lambda: len(receiver.artifacts()) == 500)


def test_a_vector_that_is_not_finite_is_neither_published_nor_held_against_anyone(
    node, receiver
):
    honest = node.generate(range(3))
    break_nonces(node, 1)
    reply = node.ok(f"{POW}/generate", node.body(nonces=[0, 1, 2], wait=True))
    assert (reply["artifacts"], reply["excluded_nonces"]) == (honest[::2], [1])
    verdict = node.validate(honest)
    assert (verdict["n_total"], verdict["n_mismatch"], verdict["excluded_nonces"]) == (
        2,
        0,
        [1],
    )
    with node.mining(url=receiver.url):
        assert wait_until(receiver.artifacts)[:2] == honest[::2]
    # The validation tried its nonce on the plain path too.
    assert node.metric("vllm:poc_non_finite_vectors_total") == 4


def test_with_nothing_scorable_a_job_fails_and_casts_no_vote(node, receiver):
    honest = node.generate([1])
    break_nonces(node, 1)
    body = node.body(nonces=[1], wait=True, validation={"artifacts": honest})
    assert node.post(f"{POW}/generate", body).status_code == 503
    result = node.result(
        node.validate(honest, wait=False, url=receiver.url)["request_id"]
    )
    assert result["status"] == "failed"
    assert "no finite result" in result["error"]
    node.enqueue([2], url=receiver.url)
    assert [post.path for post in wait_until(lambda: receiver.posts)] == ["/generated"]


def test_a_nonce_that_the_engine_aborts_fails_the_job_and_not_the_queue(node):
    node.engine.aborting = True
    assert "did not compute nonce 1: abort" in node.result(node.enqueue([1]))["error"]
    node.engine.aborting = False
    assert node.result(node.enqueue([1]))["status"] == "completed"


@pytest.mark.parametrize("wait", [False, True])
def test_a_validation_goes_on_after_a_pause(node, wait):
    honest, engine = node.generate(range(5)), node.engine
    engine.asleep, before = True, engine.num_asking
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(node.validate, honest, wait)
        wait_until(lambda: engine.num_asking > before + 1)
        engine.asleep = False
    verdict = reply.result() if wait else node.result(reply.result()["request_id"])
    assert (verdict["n_total"], verdict["n_mismatch"]) == (5, 0)


def test_a_prover_cannot_dodge_the_vote_with_a_negative_nonce(node):
    assert (
        node.validate([{"nonce": -(2**31), "vector_b64": ""}])["fraud_detected"] is True
    )


def test_a_rank_without_poc_fails_the_job_instead_of_accusing_the_prover(node):
    honest = node.generate([1])
    node.engine.as_chat = True
    result = node.result(node.validate(honest, wait=False)["request_id"])
    assert "every node needs --enable-poc" in result["error"]
