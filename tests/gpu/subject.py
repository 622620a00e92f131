"""A running server, beside what it should answer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.gpu.models import Limits, Tensors
from tests.gpu.plugin import Found
from tests.support.checks import PROMPT
from tests.support.client import CHALLENGE, Client
from tests.support.oracle import Oracle, worst_distance
from tests.support.server import Server

# As many as a server has sequence slots, so that they push every nonce out.
PROMPTS = [[*PROMPT, index] for index in range(4)]


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool = False

    @torch.no_grad()
    def expected(self, oracle: Oracle) -> torch.Tensor:
        """The oracle's logprobs of the whole vocabulary, at each of the tokens."""
        ids = torch.tensor([self.prompt + self.tokens[:-1]])
        logits = oracle.model(ids, use_cache=False).logits[0, len(self.prompt) - 1 :]
        return logits.log_softmax(-1)

    def error(self, oracle: Oracle) -> float:
        """The largest difference from the oracle's logprobs of the same tokens.

        Rounding may rightly flip a near-tie, so a greedy token is held to what that
        difference allows: the oracle's best token may lead it by twice as much.
        """
        assert len(self.logprobs) == len(self.tokens) > 0, self
        rows = self.expected(oracle)
        expected = rows[range(len(rows)), self.tokens]
        errors = (torch.tensor(self.logprobs) - expected).abs()
        if self.is_greedy:
            errors = errors.maximum((rows.amax(-1) - expected) / 2)
        return float(errors.max())


@dataclass
class Subject:
    server: Server
    tensors: Tensors
    """The checkpoint's, which the oracle has too."""
    oracle: Oracle
    limits: Limits
    without_poc: Client | None = None
    with_members: Server | None = None
    """If `server` cannot have them."""
    has_graphs: bool = False
    is_null: bool = False
    found: Found | None = None

    def greedy(self, prompts, max_tokens=8, **fields):
        body = self.server.completion(prompts, max_tokens, logprobs=0, **fields)
        choices = self.server.ok("/v1/completions", body)["choices"]
        assert all(len(choice["token_ids"]) == max_tokens for choice in choices)
        return [
            Answer(prompt, c["token_ids"], c["logprobs"]["token_logprobs"], True)
            for prompt, c in zip(prompts, choices, strict=True)
        ]

    def logprobs(self, title, answers, oracle=None):
        errors = (answer.error(oracle or self.oracle) for answer in answers)
        self.found.at_most(f"logprobs of {title}", errors, self.limits.logprob)

    def moved(self, answers):
        """Otherwise a server that added no noise might pass."""
        error = max(answer.error(self.oracle) for answer in answers)
        limit = self.limits.logprob
        text = f"their error against the base: {error:.2g}, which must exceed {limit}"
        self.found(text, error > limit)

    def vectors(self, title, artifacts, **challenge):
        nonces = [artifact["nonce"] for artifact in artifacts]
        expected = self.oracle.artifacts(nonces, **CHALLENGE | challenge)
        distance = worst_distance(artifacts, expected)
        self.found.at_most(f"distance of {title}", [distance], self.limits.vector)

    def worst_margins(self, artifacts, **challenge):
        """Each trajectory's largest margin under the oracle."""
        worst = []
        for artifact in artifacts:
            points = artifact["k_points_steps"]
            assert len(points) == challenge["max_tokens"] + 1, artifact
            given = CHALLENGE | challenge | {"claimed": points}
            worst.append(max(self.oracle.chain(artifact["nonce"], **given)[1]))
        return worst

    def points(self, title, artifacts, **challenge):
        margins = self.worst_margins(artifacts, **challenge)
        self.found.at_most(f"margin of {title}", margins, self.limits.margin)
