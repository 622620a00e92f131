"""What the network's gateway passes, and stock vLLM 0.35 or our guards would refuse."""

import pytest

from tests.replay.network import MASKED, answer, assert_same, chat, positions, replay

A, B, C = 64, 65, 66  # The tiny models' ids of these letters.


def assert_serves_what_the_gateway_passes(server):
    """For a server of a tiny model under the profile. Each answer is replayed too."""

    def served(**fields):
        body = chat(server, logprobs_mode="processed_logprobs", **fields)
        executed = answer(server, body)
        assert_same(replay(server, body, executed), executed)
        return executed

    # The words that decide come after 7,808 tokens of others.
    words = [f"{i:0128}" for i in range(61)] + ["aa", "bb", "b" * 128]
    biased = {"allowed_token_ids": [A, B], "logit_bias": {A: 50}}
    assert served(bad_words=words, **biased)["token_ids"] == [A, B, A, B]

    stops = [token for token in range(256) if token not in (A, B, C)]
    held = served(stop_token_ids=stops, min_tokens=4)
    assert len(held["token_ids"]) == 4
    assert set(held["token_ids"]) <= {A, B, C}

    for penalty in (1e-33, 5e-324):
        repeated = served(repetition_penalty=penalty)
        for position in positions(repeated):
            found = [entry["logprob"] for entry in position["top_logprobs"]]
            assert found == pytest.approx([0, MASKED, MASKED, MASKED, MASKED])
    fresh = served(repetition_penalty=1e300, temperature=0)["token_ids"]
    assert len(set(fresh)) == len(fresh)
