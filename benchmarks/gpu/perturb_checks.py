"""Weight noise on a running server, against the oracle of the same weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from benchmarks.gpu.launch import PATIENT_SECONDS
from benchmarks.gpu.models import FP8_BLOCK, oracle_of, widened
from benchmarks.gpu.results import Check, Finding
from benchmarks.gpu.subject import PROMPTS, Answer, Subject
from tests.perturb import checkpoints, low_rank
from tests.perturb.client import checksums
from tests.perturb.members import name_of
from tests.support.oracle import Oracle

Term = dict[str, Any]
SIGMA = 0.02
NUM_SLOTS = 3
"""`--perturb-members`. The population has more members, so that one must wait."""
_TERMS: list[Term] = [
    {"seed": 7, "sigma": SIGMA, "rank": 1},
    {"seed": 2**64 - 1, "sigma": SIGMA, "rank": 1},
    {"seed": 7, "sigma": SIGMA, "rank": 1, "negate": True},
    {"seed": 0, "sigma": SIGMA, "rank": 1},
]
_RECIPE = "/perturbation/recipe"


def _moved(subject: Subject, answers: list[Answer]) -> Finding:
    """Otherwise a server that added no noise might pass."""
    text, is_the_base = subject.logprobs("the same against the base", answers)
    return f"{text}, which they must exceed", not is_the_base


def _merged(subject: Subject, terms: list[Term]) -> Oracle:
    tensors = low_rank.merged(widened(subject.tensors), terms)
    return oracle_of(subject.server.model, tensors)


def perturbation(subject: Subject) -> Check:
    server, term = subject.server, {"seed": 7, "sigma": SIGMA}
    base = checksums(server)
    server.ok("/perturb", term)
    try:
        answers = subject.greedy(PROMPTS)
    finally:
        server.ok("/restore", term)
    tensors = checkpoints.perturbed(subject.tensors, [(7, SIGMA)], block=FP8_BLOCK)
    oracle = oracle_of(server.model, tensors)
    yield subject.logprobs("the perturbed model", answers, oracle)
    yield _moved(subject, answers)
    yield "the undo restores every bit", checksums(server) == base
    yield subject.logprobs("the restored model", subject.greedy(PROMPTS))


def population(subject: Subject) -> Check:
    def ask(term: Term | None) -> list[Answer]:
        return subject.greedy(PROMPTS[:1], 16, model=name_of(subject.server, term))

    with ThreadPoolExecutor(1 + len(_TERMS)) as pool:
        of_base, *of_members = pool.map(ask, [None, *_TERMS])
    yield subject.logprobs("the base beside its members", of_base)
    for term, answers in zip(_TERMS, of_members, strict=True):
        title = name_of(subject.server, term).rpartition("@")[2]
        yield subject.logprobs(title, answers, _merged(subject, [term]))
    yield _moved(subject, of_members[-1])
    # The last step was a member's, and PoC must not inherit its noise.
    yield subject.vectors("a nonce after them", subject.server.generate([0]))


def commit(subject: Subject) -> Check:
    server, terms = subject.server, _TERMS[:2]
    base, recipe = checksums(server), server.get(_RECIPE).json()
    server.ok("/commit", {"terms": terms})
    try:
        answers = subject.greedy(PROMPTS)
    finally:
        options = {"headers": server.headers, "timeout": PATIENT_SECONDS}
        reply = requests.put(server.url + _RECIPE, json=recipe, **options)
        assert reply.ok, reply.text
    yield subject.logprobs("the new base", answers, _merged(subject, terms))
    yield _moved(subject, answers)
    yield "the old recipe restores every bit", checksums(server) == base
