"""What the alerts learn of a round that never starts, or that fails."""

from tests.support.client import POW
from tests.support.receiver import wait_until

FAULTS, START = "vllm:poc_round_faults_total", f"{POW}/init/generate"


def test_a_refusal_counts_unless_it_is_of_the_running_round(node, log):
    assert node.post(START, {}).status_code >= 400
    assert node.post(START, node.body(model="other")).status_code == 409
    with node.mining():
        assert node.post(START, node.body()).status_code == 409
        assert node.metric(FAULTS, fault="refused") == 2
        assert node.post(START, node.body(block_hash="next")).status_code == 409
    assert (node.metric(FAULTS, fault="refused"), node.metric(FAULTS)) == (3, 3)
    assert "PoC round refused: 'a round is already running'" in log()


def test_a_failed_round_counts_and_is_no_longer_mining(node):
    with node.mining():
        assert node.metric("vllm:poc_mining", scheme="prefill") == 1
        assert node.metric("vllm:poc_mining", scheme="decode") == 0
        node.engine.as_chat = True
        wait_until(lambda: node.metric(FAULTS, fault="failed") == 1)
        assert node.metric("vllm:poc_mining") == 0
