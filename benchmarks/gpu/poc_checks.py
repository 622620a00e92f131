"""PoC on a running server, against the oracle."""

import re
from functools import partial
from typing import Any

from yarl import URL

from benchmarks.gpu.launch import PATIENT_SECONDS
from benchmarks.gpu.results import Check, at_most
from benchmarks.gpu.subject import PROMPTS, Answer, Artifacts, Subject
from tests.support.checks import forged
from tests.support.receiver import Receiver, wait_until
from tests.support.server import Server
from vllm.fork.commands.client import Client
from vllm.parity.client import Engine
from vllm.parity.compare import compare

_STEPS = "vllm:poc_steps_total"


def prefill_scheme(subject: Subject) -> Check:
    """Its steps run in a full graph, in a padded piecewise one, and in none."""
    jobs: list[tuple[list[int], dict[str, Any]]] = [
        ([0, 1, 2], {"seq_len": 1}),
        ([3, 4], {"seq_len": 27, "block_hash": "another", "poc_stronger_rng": True}),
        ([5, 6, 7], {"seq_len": 333, "k_dim": 32}),
    ]
    for nonces, challenge in jobs:
        artifacts = subject.server.generate(nonces, **challenge)
        assert [artifact["nonce"] for artifact in artifacts] == nonces
        yield subject.vectors(f"{challenge['seq_len']} tokens", artifacts, **challenge)


def decode_scheme(subject: Subject) -> Check:
    server = subject.server
    challenge: dict[str, Any] = {"seq_len": 57, "max_tokens": 16, "block_hash": "third"}
    mined = server.generate(range(3), decode=True, **challenge)
    yield subject.points("mined points", mined, **challenge)

    fake = forged(mined)
    expected = subject.worst_margins(fake, **challenge)
    # At its own margin, the first nonce is doubtful, and runs again step by step.
    for way, threshold in [("in one pass", 1.5), ("step by step", expected[0])]:
        test = {"dist_threshold": threshold}
        verdict = server.validate(fake, decode=True, stat_test=test, **challenge)
        found = [nonce["mismatch_margin_max"] for nonce in verdict["per_nonce"]]
        errors = [abs(a - b) for a, b in zip(found, expected, strict=True)]
        yield at_most(f"a forgery's margins {way}", errors, subject.limits.margin)


def _is_under_way(server: Server, request_id: str, steps_before: float) -> bool:
    """Or over, since a job may end in fewer steps, or fail."""
    is_over = server.poll(request_id)["status"] not in ("queued", "running")
    return is_over or server.metric(_STEPS) > steps_before + 2


def _preempted(subject: Subject, **fields: Any) -> tuple[Artifacts, list[Answer]]:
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


def preemption(subject: Subject) -> Check:
    answers: list[Answer] = []
    # MLA on a CPU has no chunked prefill, so such a nonce takes a single step.
    if "enable_chunked_prefill=False" in subject.server.log:
        yield "without chunked prefill, only trajectories can be preempted", True
    else:
        artifacts, answers = _preempted(subject, seq_len=500)
        yield subject.vectors("preempted nonces", artifacts, seq_len=500)
    challenge = {"seq_len": 5, "max_tokens": 24}
    artifacts, more = _preempted(subject, decode=True, **challenge)
    yield subject.points("preempted trajectories", artifacts, **challenge)
    yield subject.logprobs("the chat", answers + more)


def _wait_for_nonces(server: Server) -> None:
    goal = server.num_mined() + 4
    wait_until(lambda: server.num_mined() >= goal, PATIENT_SECONDS)


def chat_beside_a_round(subject: Subject) -> Check:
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
    yield subject.logprobs("the chat", answers)
    yield subject.vectors("the round's nonces", mined[:: len(mined) // 32 + 1])


def parity(subject: Subject, without_poc: Server, limit: float) -> Check:
    """One prompt at a time, so that both servers run the same kernels on it."""

    def decode(server: Server, salt: str) -> list[Any]:
        engine = Engine(Client(URL(server.url), None), PATIENT_SECONDS)
        engine.identify(server.model)
        return [engine.decode(prompt * 5, 16, salt) for prompt in PROMPTS]

    expected = decode(without_poc, "off")
    states = {"idle": decode(subject.server, "idle")}
    with subject.server.mining(batch_size=0):
        _wait_for_nonces(subject.server)
        states["mining"] = decode(subject.server, "mining")
    for state, answers in states.items():
        pairs = zip(expected, answers, strict=True)
        found = [compare(theirs, ours, 2 * limit) for theirs, ours in pairs]
        outcomes = {each.outcome for each in found}
        text = f"tokens with PoC {state}: {', '.join(sorted(outcomes))}"
        yield text, outcomes <= {"exact", "near-tie"}
        yield at_most("their logprobs", (each.logprob_drift for each in found), limit)


def self_check(subject: Subject) -> Check:
    """A server that had stepped down would have passed the other checks unseen."""
    server = subject.server
    for line in re.findall(r"\w*.?[Ss]elf-check[,: ].*", server.log):
        yield line, True
    for scheme in "prefill", "decode":
        path = server.path(scheme)
        assert path == "fast", f"the {scheme} scheme's path is {path}"
    assert "noise kernels agree" in server.log, "the noise's kernels are not in use"


def graph_use(subject: Subject, has_graphs: bool) -> Check:
    """It comes last, and shows what the other checks have tested."""
    for kind in ("full", "piecewise"):
        count = subject.server.metric("vllm:poc_graph_steps_total", graph=kind)
        text = f"{count:.0f} PoC steps in {kind} graphs"
        assert bool(count) == has_graphs, text
        yield text, True
