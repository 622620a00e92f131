"""Ask a server for members, and check them against their merged weights."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.perturb import low_rank


def name_of(server, term):
    if term is None:
        return server.model
    name = f"{server.model}@seed={term['seed']},sigma={term['sigma']}"
    return name + ",negate" * term.get("negate", False)


def sample(server, term, prompt, max_tokens, **fields):
    """The prompt's and the answer's tokens, and the logprobs that were asked for."""
    name = name_of(server, term)
    body = server.completion(prompt, max_tokens, model=name, logprobs=0, **fields)
    reply = server.ok("/v1/completions", body)
    assert reply["model"] == name
    [choice] = reply["choices"]
    logprobs = [x for x in choice["logprobs"]["token_logprobs"] if x is not None]
    return prompt + choice["token_ids"], torch.tensor(logprobs)


def assert_match_merged(server, terms, prompt, max_tokens, folder):
    """All at once, each with a prompt of another length. None is the base."""

    def ask(place):
        return sample(server, terms[place], prompt[place:], max_tokens, echo=True)

    with ThreadPoolExecutor(len(terms)) as pool:
        answers = list(pool.map(ask, range(len(terms))))
    for place, (term, (ids, ours)) in enumerate(zip(terms, answers, strict=True)):
        merged = [term] if term else []
        expected = low_rank.logprobs(server.model, merged, ids, folder / str(place))
        assert (ours - expected).abs().max() < 1e-4, term
    base = low_rank.logprobs(server.model, [], answers[0][0], folder / "base")
    assert (answers[0][1] - base).abs().max() > 0.01, "the first must be a member"
