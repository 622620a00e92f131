import pytest
import torch
import transformers

from tests.replay.network import EOS, MASKED, positions, top
from tests.replay.oracle import scores
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def oracle(tiny_model):
    return Oracle(tiny_model("qwen3"))


@pytest.fixture(scope="session")
def ids(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model("qwen3")).encode


@pytest.fixture(scope="session")
def logits_of(oracle, ids):
    """Transformers' logits before each token of an answer."""

    @torch.no_grad()
    def compute(body, token_ids, processed=True):
        prompt = ids(body["messages"][0]["content"])
        tokens = torch.tensor([prompt + token_ids])
        logits = oracle.model(tokens).logits[0, len(prompt) - 1 : -1]
        if processed:
            logits[: body.get("min_tokens", 0), EOS] = -torch.inf
            logits /= body["temperature"] or 1
            ratios = (logits - logits.amax(-1, keepdim=True)).exp()
            logits[ratios < body.get("min_p", 0)] = -torch.inf
        return logits

    return compute


@pytest.fixture(scope="session")
def sampled(logits_of):
    """What the network's noise picks in place of each token of an answer."""

    def pick(body, token_ids):
        logits = logits_of(body, token_ids).numpy()
        noised = scores(logits, body["seed"]) if body["temperature"] else logits
        return noised.argmax(-1).tolist()

    return pick


@pytest.fixture(scope="session")
def assert_matches_transformers(logits_of):
    def check(choice, body):
        processed = body["logprobs_mode"] == "processed_logprobs"
        logits = logits_of(body, choice["token_ids"], processed)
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
