import pytest
import torch
import transformers

from tests.replay.network import EOS, MASKED, positions, top
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return Oracle(tiny_model("qwen3"))


@pytest.fixture(scope="session")
def ids(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model("qwen3")).encode


@pytest.fixture(scope="session")
def assert_matches_transformers(oracle, ids):
    @torch.no_grad()
    def check(choice, body):
        prompt = ids(body["messages"][0]["content"])
        tokens = torch.tensor([prompt + choice["token_ids"]])
        logits = oracle.model(tokens).logits[0, len(prompt) - 1 : -1]
        if body["logprobs_mode"] == "processed_logprobs":
            logits[: body.get("min_tokens", 0), EOS] = -torch.inf
            logits /= body["temperature"]
            ratios = (logits - logits.amax(-1, keepdim=True)).exp()
            logits[ratios < body.get("min_p", 0)] = -torch.inf
        expected = logits.log_softmax(-1).clamp(min=MASKED)
        for row, token_id, position in zip(
            expected, choice["token_ids"], positions(choice), strict=True
        ):
            assert position["token"] == str(token_id)
            assert len(top(position)) == 5
            assert str(int(row.argmax())) in top(position)
            for token, logprob in top(position).items():
                assert logprob == pytest.approx(float(row[int(token)]), abs=1e-3)

    return check
