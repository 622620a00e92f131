import time

import pytest

from tests.support.receiver import wait_until
from vllm.poc.service import windows
from vllm.poc.service.windows import Windows

DECODE = {"decode": True, "max_tokens": 4}


def closes_after(*lengths):
    learned = Windows(185)
    for seconds in lengths:
        learned.learn(seconds)
    return [round(close) for close in learned.closes()]


@pytest.mark.parametrize(
    ("lengths", "closes"),
    [
        ([], [183]),
        ([176], [183]),
        ([176, 176], [174]),
        ([170, 185, 185, 185, 185], [183]),
        ([178, 180, 185, 190, 192], [180]),
        ([194] * 5, [192]),
        ([250] * 2, [247]),
        ([60], [183]),
        ([5, 5, 5, 10_000, 10_000, 10_000], [183]),
        ([60, 60], [59, 183]),
    ],
)
def test_the_close_follows_the_network_and_not_a_single_odd_round(lengths, closes):
    assert closes_after(*lengths) == closes


def test_a_round_of_hours_keeps_a_short_history_and_its_early_share(monkeypatch):
    now = 0.0
    monkeypatch.setattr(windows.Tally, "elapsed", property(lambda _: now))
    tally = Windows(185).open(lambda: 10 * now + 3)
    for tenth in range(1, 300_001):
        now = tenth / 10
        tally.accepted(tally.send(), 1)
    now += 50
    tally.refused()
    tally.stop()
    assert len(tally._history) < 8000
    expected = 30_000, 300_000, 1 / 3, 3
    assert tally.earnings() == pytest.approx(expected, rel=0.005)


def earnings(node, scheme):
    wait_until(lambda: node.metric("vllm:poc_rounds_total"))
    names = "seconds", "delivered", "early_share", "lost"
    return [node.metric(f"vllm:poc_round_{name}", scheme=scheme) for name in names]


def test_artifacts_go_as_they_are_ready_in_ten_posts_a_second_at_most(serve, receiver):
    node = serve(callback_interval=0.1)
    start = time.monotonic()
    with node.mining(url=receiver.url):
        wait_until(lambda: len(receiver.posts) >= 10)
        assert len(receiver.posts) <= 10 * (time.monotonic() - start)
    _, delivered, _, lost = earnings(node, "prefill")
    assert (delivered, lost) == (len(receiver.artifacts()), 0)


def test_a_close_between_waves_is_found_and_plans_the_next_round(serve, receiver, log):
    node = serve(hidden_size=256, window=4, callback_timeout=0.3)
    with node.mining(url=receiver.url, batch_size=1, **DECODE):
        wait_until(node.num_mined)
        node.engine.held = True
        wait_until(lambda: node.engine.requests)
        num_mined = node.num_mined()
        wait_until(lambda: len(receiver.artifacts()) == num_mined)
        num_posts = len(receiver.posts)
        wait_until(lambda: len(receiver.posts) > num_posts)
        receiver.status = 503
        wait_until(lambda: receiver.posts[-1].status == 503)
        node.engine.held = False
        wait_until(lambda: node.num_mined() > num_mined)
    seconds, delivered, _, _ = earnings(node, "decode")
    assert delivered == num_mined == node.metric("vllm:poc_artifacts_delivered_total")
    assert seconds >= 0.8 * 0.989 * 4
    assert "Dropped: {'stopped'" in log()

    expected = Windows(4)
    expected.learn(seconds)
    node.engine.held = True
    with node.mining(batch_size=1, **DECODE):
        [request] = wait_until(lambda: list(node.engine.requests.values()))
    assert request.poc.window.closes == expected.closes()
    assert request.poc.window.serial == 1


def test_a_round_that_delivers_nothing_has_lost_all_its_work(serve, receiver, log):
    node = serve(callback_timeout=0.3)
    receiver.status = 503
    with node.mining(url=receiver.url):
        wait_until(node.num_mined)
    _, delivered, early_share, lost = earnings(node, "prefill")
    assert (delivered, early_share) == (0, 0)
    assert lost == node.metric("vllm:poc_nonces_total")
