"""A running server against the oracle.

Each check runs on the server of each case. In `make test` it runs on the shared server
instead, twice: it must pass as that is, and fail once a fault is planted.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import requests
import torch

from tests.gpu import launch
from tests.gpu.cases import CASES, SERVER_CHECKS
from tests.gpu.launch import PARITY_CASES, PATIENT_SECONDS, WITHOUT_MEMBERS
from tests.gpu.models import FLOAT32, FP8_BLOCK, oracle_of, widened
from tests.gpu.subject import PROMPTS, Answer, Subject
from tests.perturb import checkpoints, low_rank
from tests.perturb.client import checksums
from tests.perturb.members import name_of
from tests.replay import network
from tests.replay.oracle import scores
from tests.support.checks import forged, long_prompt
from tests.support.client import Client
from tests.support.receiver import Receiver, wait_until
from vllm.parity import compare

SERVED = [name for name, case in CASES.items() if case.file == SERVER_CHECKS]
_STEPS = "vllm:poc_steps_total"
_WAYS = ("one-pass", "stepwise")
_PROCESSED = {
    "logprobs_mode": "processed_logprobs",
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.5,
    "logit_bias": {"64": 1},
    "bad_words": ["ab"],
    "min_tokens": 4,
    # It allows token 0, which is all that the null GPU samples.
    "structured_outputs": {"regex": "[!-z]{99}"},
}
SIGMA = 0.02
# One more than a server has slots for, so that a member must wait.
_TERMS = [
    {"seed": 7, "sigma": SIGMA, "rank": 1},
    {"seed": 2**64 - 1, "sigma": SIGMA, "rank": 1},
    {"seed": 7, "sigma": SIGMA, "rank": 1, "negate": True},
    {"seed": 0, "sigma": SIGMA, "rank": 1},
]
_RECIPE = "/perturbation/recipe"


def on(cases, also_shared=True):
    params = [pytest.param(case, marks=pytest.mark.gpu(case=case)) for case in cases]
    if also_shared:
        params += ["shared", pytest.param("planted", marks=pytest.mark.planted)]
    return pytest.mark.parametrize("running", params, indirect=True)


everywhere = on(SERVED)


def _shared(server, is_planted):
    tensors = checkpoints.read(server.model)
    if is_planted:  # As if the server had loaded one matrix transposed.
        name = "model.layers.2.mlp.down_proj.weight"
        tensors[name] = tensors[name].T.contiguous()
    # One of its members stands in for the server without PoC.
    other = Client(server.url, f"base@seed=1,sigma={0.001 * is_planted}")
    other.headers = server.headers
    return Subject(server, tensors, oracle_of(server.model, tensors), FLOAT32, other)


@pytest.fixture(scope="module")
def running(request):
    if request.param in SERVED:
        torch.set_num_threads(1)  # The oracle shares the cores with every other case.
        with launch.serve(request.getfixturevalue("order"), request.param) as subject:
            yield subject
    else:
        yield _shared(request.getfixturevalue("served"), request.param == "planted")


@pytest.fixture
def subject(running, found):
    return replace(running, found=found)


@on(SERVED, also_shared=False)
def test_start(subject):
    subject.server.name_kernels(subject.found)


@everywhere
def test_chat(subject):
    subject.logprobs("a batch", subject.greedy(PROMPTS[:3]))
    # The second finds the first in the prefix cache.
    for length in (100, 300):
        answers = subject.greedy([long_prompt(length)])
        subject.logprobs(f"a prompt of {length}", answers)


@everywhere
def test_prefill_scheme(subject):
    """Its steps run in a full graph, in a padded piecewise one, and in none."""
    jobs = [
        ([0, 1, 2], {"seq_len": 1}),
        ([3, 4], {"seq_len": 27, "block_hash": "another", "poc_stronger_rng": True}),
        ([5, 6, 7], {"seq_len": 333, "k_dim": 32}),
    ]
    for nonces, challenge in jobs:
        artifacts = subject.server.generate(nonces, **challenge)
        assert [artifact["nonce"] for artifact in artifacts] == nonces
        subject.vectors(f"{challenge['seq_len']} tokens", artifacts, **challenge)


@everywhere
def test_decode_scheme(subject):
    server = subject.server
    challenge = {"seq_len": 57, "max_tokens": 16, "block_hash": "third"}
    mined = server.generate(range(3), decode=True, **challenge)
    subject.points("mined points", mined, **challenge)

    fake = forged(mined)
    expected = subject.worst_margins(fake, **challenge)
    # At its own margin, the first nonce is doubtful, and runs again step by step.
    for way, threshold in [("in one pass", 1.5), ("step by step", expected[0])]:
        test = {"dist_threshold": threshold}
        verdict = server.validate(fake, decode=True, stat_test=test, **challenge)
        margins = [nonce["mismatch_margin_max"] for nonce in verdict["per_nonce"]]
        errors = [abs(a - b) for a, b in zip(margins, expected, strict=True)]
        subject.found.at_most(
            f"a forgery's margins {way}", errors, subject.limits.margin
        )


def _is_under_way(server, request_id, steps_before):
    """Or over, since a job may end in fewer steps, or fail."""
    is_over = server.poll(request_id)["status"] not in ("queued", "running")
    return is_over or server.metric(_STEPS) > steps_before + 2


def _preempted(subject, **fields):
    """A job's artifacts, and the answers of the chat that pushed its nonces out."""
    server, metric = subject.server, "vllm:poc_preemptions_total"
    before = server.metric(metric)
    # A GPU ends a small job before the chat arrives, and a CPU is slow on a large one.
    for num_nonces in (2, 4, 8, 16, 32, 64, 128, 256):
        steps = server.metric(_STEPS)
        request_id = server.enqueue(range(num_nonces), **fields)
        wait_until(partial(_is_under_way, server, request_id, steps), PATIENT_SECONDS)
        answers = subject.greedy(PROMPTS, 16)
        result = server.result(request_id)
        assert result["status"] == "completed", result
        if server.metric(metric) > before:
            return result["artifacts"], answers
    raise AssertionError("chat never preempted a nonce")


@everywhere
def test_preemption(subject):
    answers = []
    # MLA on a CPU has no chunked prefill, so such a nonce takes a single step.
    if "enable_chunked_prefill=False" in subject.server.log:
        subject.found("without chunked prefill, only trajectories can be preempted")
    else:
        artifacts, answers = _preempted(subject, seq_len=500)
        subject.vectors("preempted nonces", artifacts, seq_len=500)
    challenge = {"seq_len": 5, "max_tokens": 24}
    artifacts, more = _preempted(subject, decode=True, **challenge)
    subject.points("preempted trajectories", artifacts, **challenge)
    subject.logprobs("the chat", answers + more)


def _wait_for_nonces(server):
    goal = server.num_mined() + 4
    wait_until(lambda: server.num_mined() >= goal, PATIENT_SECONDS)


@everywhere
def test_chat_beside_a_round(subject):
    server, answers = subject.server, []
    with Receiver() as receiver:
        with server.mining(url=receiver.url, batch_size=0):
            for num_prompts in (1, 3, 4):
                _wait_for_nonces(server)
                answers += subject.greedy(PROMPTS[:num_prompts])
            _wait_for_nonces(server)
            num_mined = server.num_mined()
        wait_until(lambda: len(receiver.artifacts()) >= num_mined)
        mined = receiver.artifacts()
    subject.logprobs("the chat", answers)
    subject.vectors("the round's nonces", mined[:: len(mined) // 32 + 1])


def _request(subject, **fields):
    plain = {"max_tokens": 24, "temperature": 1, "logprobs_mode": "raw_logprobs"}
    return network.chat(subject.server, **plain | fields)


def _chat(subject, body):
    reply = subject.server.ok(network.CHAT, body)
    [choice] = reply["choices"]
    logprobs = [position["logprob"] for position in network.positions(choice)]
    return Answer(reply["prompt_token_ids"], choice["token_ids"], logprobs)


def _replay(subject, body, of, way):
    """With another seed, so that only forcing can bring the tokens back."""
    fields = network.enforce(of.tokens) | {"seed": 1234, "replay_mode": way}
    return _chat(subject, body | fields)


@everywhere
def test_replay(subject):
    body = _request(subject)
    executed = _chat(subject, body)
    subject.logprobs("the executor", [executed])
    for way in _WAYS:
        replayed = _replay(subject, body, executed, way)
        subject.found(
            f"a {way} replay has its tokens", replayed.tokens == executed.tokens
        )
        subject.logprobs("that replay", [replayed])

    body = _request(subject, **_PROCESSED)
    executed = _chat(subject, body | {"top_k": 20})
    # These cuts lie far from the executor's tokens, so rounding moves none across one.
    body |= {"top_k": 80, "top_p": 0.99}
    passed, stepped = (_replay(subject, body, executed, way) for way in _WAYS)
    errors = np.abs(np.subtract(passed.logprobs, stepped.logprobs))
    title = "the two ways apart, with penalties and a grammar"
    subject.found.at_most(title, errors, 2 * subject.limits.logprob)


@everywhere
def test_audit(subject):
    """A gap is a difference of two logprobs, so it may be off by twice as much."""
    body, limit = _request(subject, ignore_eos=True), 2 * subject.limits.logprob
    executed = _chat(subject, body)
    logprobs = executed.expected(subject.oracle).numpy()

    def oracles_gaps(seed):
        noised = scores(logprobs, seed)
        return noised.max(1) - noised[range(len(noised)), executed.tokens]

    subject.found.at_most(
        "gaps of the sampled tokens", oracles_gaps(body["seed"]), limit
    )
    for whose, seed in [("the executor's", body["seed"]), ("another", 2**62 + 5)]:
        verdict = network.audit(subject.server, body, executed.tokens, seed=seed)
        errors = np.abs(verdict["gaps"] - oracles_gaps(seed))
        subject.found.at_most(
            f"error of the audit's gaps for {whose} seed", errors, limit
        )
    subject.found("that other seed fails the audit", not verdict["passed"])


@pytest.mark.title("/sample")
@everywhere
def test_sample(subject):
    # The null GPU reports every token as 0, and the route looks the prompt's tokens up.
    prompt = [0] * 20 if subject.is_null else long_prompt(20)
    reply = subject.server.ok(
        "/sample",
        {
            "prompt": {"chunks": [{"tokens": prompt}]},
            "num_samples": 3,
            "sampling_params": {"max_tokens": 8, "seed": 0, "stop": []},
            "prompt_logprobs": True,
        },
    )
    samples = [Answer(prompt, s["tokens"], s["logprobs"]) for s in reply["sequences"]]
    subject.found(
        "3 samples differ", len({tuple(each.tokens) for each in samples}) == 3
    )
    subject.logprobs("the samples", samples)
    scored = Answer(prompt[:1], prompt[1:], reply["prompt_logprobs"][1:])
    subject.logprobs("the prompt", [scored])


def _merged(subject, terms):
    tensors = low_rank.merged(widened(subject.tensors), terms)
    return oracle_of(subject.server.model, tensors)


@everywhere
def test_perturbation(subject):
    server, term = subject.server, {"seed": 7, "sigma": SIGMA}
    base = checksums(server)
    server.ok("/perturb", term)
    try:
        answers = subject.greedy(PROMPTS)
    finally:
        server.ok("/restore", term)
    tensors = checkpoints.perturbed(subject.tensors, [(7, SIGMA)], block=FP8_BLOCK)
    oracle = oracle_of(server.model, tensors)
    subject.logprobs("the perturbed model", answers, oracle)
    subject.moved(answers)
    subject.found("the undo restores every bit", checksums(server) == base)
    subject.logprobs("the restored model", subject.greedy(PROMPTS))


@on([case for case in SERVED if case != WITHOUT_MEMBERS])
def test_population(subject):
    miner = subject.server
    subject = replace(subject, server=subject.with_members or miner)

    def ask(term):
        return subject.greedy(PROMPTS[:1], 16, model=name_of(subject.server, term))

    with ThreadPoolExecutor(1 + len(_TERMS)) as pool:
        of_base, *of_members = pool.map(ask, [None, *_TERMS])
    subject.logprobs("the base beside its members", of_base)
    for term, answers in zip(_TERMS, of_members, strict=True):
        title = name_of(subject.server, term).rpartition("@")[2]
        subject.logprobs(title, answers, _merged(subject, [term]))
    subject.moved(of_members[-1])
    # The last step was a member's, and PoC must not inherit its noise.
    subject.vectors("a nonce after them", miner.generate([0]))


@everywhere
def test_commit(subject):
    server, terms = subject.server, _TERMS[:2]
    base, recipe = checksums(server), server.get(_RECIPE).json()
    server.ok("/commit", {"terms": terms})
    try:
        answers = subject.greedy(PROMPTS)
    finally:
        options = {"headers": server.headers, "timeout": PATIENT_SECONDS}
        reply = requests.put(server.url + _RECIPE, json=recipe, **options)
        assert reply.ok, reply.text
    subject.logprobs("the new base", answers, _merged(subject, terms))
    subject.moved(answers)
    subject.found("the old recipe restores every bit", checksums(server) == base)


def _decode(server, salt):
    """One prompt at a time, so that both servers run the same kernels on it."""
    fields = {"logprobs": 5, "return_tokens_as_token_ids": True, "cache_salt": salt}
    for prompt in PROMPTS:
        body = server.completion(prompt * 5, 16, **fields)
        [choice] = server.ok("/v1/completions", body)["choices"]
        logprobs = [
            {int(key.removeprefix("token_id:")): value for key, value in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]
        yield compare.Answer(body["prompt"], choice["token_ids"], logprobs)


@on(PARITY_CASES)
def test_parity(subject):
    server, limit = subject.server, FLOAT32.logprob
    expected = [*_decode(subject.without_poc, "off")]
    states = {"idle": [*_decode(server, "idle")]}
    with server.mining(batch_size=0):
        _wait_for_nonces(server)
        states["mining"] = [*_decode(server, "mining")]
    for state, answers in states.items():
        pairs = zip(expected, answers, strict=True)
        results = [compare.compare(theirs, ours, 2 * limit) for theirs, ours in pairs]
        outcomes = {each.outcome for each in results}
        text = f"tokens with PoC {state}: {', '.join(sorted(outcomes))}"
        subject.found(text, outcomes <= {"exact", "near-tie"})
        drifts = (each.logprob_drift for each in results)
        subject.found.at_most("their logprobs", drifts, limit)


@pytest.mark.title("self-check")
@on(SERVED, also_shared=False)
def test_self_check(subject):
    """A server that had stepped down would have passed the other checks unseen."""
    server = subject.server
    for line in re.findall(r"\w*.?[Ss]elf-check[,: ].*", server.log):
        subject.found(line)
    for scheme in "prefill", "decode":
        path = server.path(scheme)
        assert path == "fast", f"the {scheme} scheme's path is {path}"
    assert "noise kernels agree" in server.log, "the noise's kernels are not in use"


@on(SERVED, also_shared=False)
def test_graphs(subject):
    """It comes late, and shows what the other checks have tested."""
    for kind in ("full", "piecewise"):
        count = subject.server.metric("vllm:poc_graph_steps_total", graph=kind)
        text = f"{count:.0f} PoC steps in {kind} graphs"
        assert bool(count) == subject.has_graphs, text
        subject.found(text)


@on(SERVED, also_shared=False)
def test_health(subject):
    subject.server.assert_alive()
