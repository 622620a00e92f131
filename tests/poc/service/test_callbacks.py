import pytest

from tests.support.receiver import Receiver, wait_until
from vllm.poc.service.transport import backoff

IDENTIFIERS = {
    "block_hash": "block",
    "block_height": 7,
    "public_key": "key",
    "node_id": 0,
}
ENCODING = {"dtype": "f16", "k_dim": 12, "endian": "le"}


def dropped(node, **labels):
    return node.metric("vllm:poc_artifacts_dropped_total", **labels)


def settle(node):
    """The number delivered, once every artifact counts as delivered or dropped."""
    name = "vllm:poc_artifacts_delivered_total"
    wait_until(
        lambda: (
            node.metric(name) + dropped(node) == node.metric("vllm:poc_nonces_total")
        )
    )
    return node.metric(name)


def test_a_rounds_callback_goes_to_the_url_byte_for_byte(node, receiver):
    path = "/v2/poc-batches/org%252Fmodel/%7e/a%2fb/../c"
    with node.mining(url=receiver.url + path):
        post = wait_until(lambda: receiver.posts)[0]
    assert post.path == f"{path}/generated"
    assert post.headers["Content-Type"] == "application/json"
    artifacts = post.body["artifacts"]
    assert post.body == IDENTIFIERS | {"artifacts": artifacts, "encoding": ENCODING}
    assert artifacts == node.generate([artifact["nonce"] for artifact in artifacts])


def test_jobs_call_back_once_with_their_result(node, receiver):
    artifacts = node.generate([1, 2], url=receiver.url)
    generation = node.enqueue([1, 2], url=receiver.url)
    verdict = node.result(
        node.validate(artifacts, wait=False, url=receiver.url)["request_id"]
    )
    wait_until(lambda: len(receiver.posts) == 2)
    result = {"request_id": generation, "artifacts": artifacts, "encoding": ENCODING}
    assert receiver.accepted("/generated") == [IDENTIFIERS | result]
    del verdict["status"]
    assert receiver.accepted("/validated") == [IDENTIFIERS | verdict]


def test_a_round_loses_nothing_to_a_receiver_that_fails_stalls_and_restarts(
    serve, receiver, log
):
    node = serve(callback_timeout=1, callback_max_retries=0)

    def wait_for_failures(count):
        name = "vllm:poc_callback_attempts_total"
        wait_until(lambda: name + "{" in node.get("/metrics").text)
        target = node.metric(name, outcome="failed") + count
        wait_until(lambda: node.metric(name, outcome="failed") >= target)

    with node.mining(url=receiver.url, batch_size=1):
        for receiver.status in (503, 429):
            wait_for_failures(3)
        receiver.answering.clear()
        wait_for_failures(1)
        receiver.stop()
        wait_for_failures(2)
        receiver.status = 200
        receiver.start()
    delivered = settle(node)
    assert dropped(node) == 0
    assert [artifact["nonce"] for artifact in receiver.artifacts()] == list(
        range(int(delivered))
    )
    assert log().count("PoC callback to") == 1


@pytest.mark.parametrize("status", [400, 404, 307])
def test_a_permanent_refusal_or_a_redirect_is_not_retried_or_followed(
    node, receiver, status
):
    receiver.status = status
    receiver.reply_headers = {"Location": f"{receiver.url}/elsewhere"}
    node.enqueue([1, 2], url=receiver.url)
    wait_until(lambda: dropped(node, reason="rejected") == 2)
    assert len(receiver.posts) == 1
    with node.mining(url=receiver.url, node_id=3):
        wait_until(lambda: len(receiver.posts) > 3)
        posts = list(receiver.posts)  # The stop may interrupt one, which is sent again.
    assert settle(node) == 0
    nonces = [a["nonce"] for post in posts for a in post.body["artifacts"]]
    assert len(nonces) == len(set(nonces))
    assert {post.path for post in receiver.posts} == {"/generated"}


def test_a_jobs_callback_is_retried_a_bounded_number_of_times(serve, receiver):
    node = serve(callback_max_retries=2)
    receiver.status = 503
    node.enqueue([1], url=receiver.url)
    wait_until(lambda: dropped(node, reason="retries_exhausted") == 1)
    assert len(receiver.posts) == 3


def test_a_vote_in_retry_outlives_a_stop(node, receiver):
    receiver.status = 503
    node.validate(node.generate([1]), wait=False, url=receiver.url)
    wait_until(lambda: receiver.posts)
    node.stop()
    receiver.status = 200
    assert wait_until(lambda: receiver.accepted("/validated"))[0]["n_total"] == 1


def test_a_dead_receiver_blocks_neither_the_queue_nor_other_receivers(serve, receiver):
    node = serve(callback_max_concurrent=2, callback_timeout=600)
    with Receiver() as dead:
        dead.answering.clear()
        for nonce in range(6):
            node.enqueue([nonce], url=dead.url)
        node.enqueue([9], url=receiver.url)
        assert wait_until(receiver.artifacts, 20)[0]["nonce"] == 9
        wait_until(lambda: len(dead.posts) >= 2)
        assert len(dead.posts) == 2


def test_stop_makes_one_last_attempt(serve, receiver):
    node = serve(callback_interval=600)
    with node.mining(url=receiver.url):
        wait_until(node.num_mined)
    assert settle(node) == len(receiver.artifacts()) > 0
    assert dropped(node) == 0


def test_stop_answers_while_the_last_attempt_hangs_and_that_attempt_is_bounded(
    serve, receiver
):
    node = serve(callback_interval=600, callback_timeout=3)
    receiver.answering.clear()
    with node.mining(url=receiver.url, batch_size=1):
        wait_until(node.num_mined)
    assert dropped(node) == 0
    assert settle(node) == 0
    assert dropped(node) == dropped(node, reason="stopped")
    assert len(receiver.posts) == 1


def test_a_rounds_backlog_drops_its_oldest(serve, receiver):
    node = serve(callback_interval=600, callback_max_artifacts=5)
    with node.mining(url=receiver.url, batch_size=1):
        wait_until(lambda: node.num_mined() > 8)
    assert settle(node) == 5
    overflow = int(dropped(node, reason="overflow"))
    assert [a["nonce"] for a in receiver.artifacts()] == list(
        range(overflow, overflow + 5)
    )


@pytest.mark.parametrize(
    "limit", [{"callback_queue_size": 2}, {"callback_max_artifacts": 4}]
)
def test_the_jobs_backlog_drops_its_oldest(serve, receiver, limit):
    node = serve(**limit)
    receiver.status = 503
    for first in (0, 2, 4):
        node.result(node.enqueue([first, first + 1], url=receiver.url))
    receiver.status = 200
    assert settle(node) == 4
    assert dropped(node, reason="overflow") == 2
    assert [artifact["nonce"] for artifact in receiver.artifacts()] == [2, 3, 4, 5]


def test_a_round_without_a_url_counts_its_artifacts_as_dropped(node):
    with node.mining():
        wait_until(node.num_mined)
    assert settle(node) == 0
    assert dropped(node) == dropped(node, reason="no_url")


def test_credentials_reach_the_receiver_and_not_the_log(node, receiver, log):
    receiver.status = 400
    node.enqueue(
        [1], url=f"http://me:hunter2@127.0.0.1:{receiver.port}/in/?token=hunter3"
    )
    wait_until(lambda: "dropped" in log())
    [post] = receiver.posts
    assert post.path == "/in/generated?token=hunter3"
    assert post.headers["Authorization"].startswith("Basic ")
    assert f"127.0.0.1:{receiver.port}/in/generated" in log()
    assert "hunter" not in log()


def test_backoff_doubles_with_jitter_up_to_its_limit():
    for failures, longest in [(1, 0.5), (2, 1), (3, 2), (10**6, 30)]:
        delays = {backoff(failures, 30) for _ in range(50)}
        assert len(delays) > 1
        assert longest / 2 <= min(delays) <= max(delays) <= longest


def test_a_503_at_the_stop_loses_nothing(serve, receiver):
    node = serve(callback_interval=600, callback_timeout=60)
    receiver.status = 503
    with node.mining(url=receiver.url):
        wait_until(node.num_mined)
    wait_until(lambda: len(receiver.posts) >= 2)
    receiver.status = 200
    assert settle(node) == len(receiver.artifacts()) > 0
    assert dropped(node) == 0
