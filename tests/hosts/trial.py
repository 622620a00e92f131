"""What must hold when a model is split over two hosts."""

import re
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from tests.hosts import namespaces
from tests.perturb.client import put_recipe, recipe_of
from tests.replay import network
from tests.support import checks
from tests.support.client import POW
from tests.support.data import TOLERANCE
from tests.support.oracle import worst_distance
from tests.support.receiver import Receiver, wait_until
from tests.support.server import FORKED, ONE_PROCESS, SMALL, UNCHECKED, Server

FLAGS = ["--enable-poc", "--enable-perturb", "--poc-step-tokens=40"]
FLAGS += ["--perturb-snapshot-seconds=0", *network.REPLAY_FLAGS]
PREFILL = {"seq_len": 75}
DECODE = {"decode": True, "seq_len": 17, "max_tokens": 6}
COMMIT = {"terms": [{"seed": seed, "sigma": 0.004, "rank": 2} for seed in range(2)]}
NONCES = range(6)
REPORT_SECONDS = 30
"""So soon must the node manager learn of a lost host."""


class OnHost(Server):
    def __init__(self, host, model, *flags, env=None):
        command = [*host.enter, "vllm", "serve", model, *SMALL, *FLAGS]
        env = FORKED | host.env | (env or {})
        super().__init__(model, *flags, env=env, command=command, host=host.address)
        self.url = self.url.replace("127.0.0.1", host.address)
        self._host, self._is_headless = host, "--headless" in flags

    def _is_up(self):
        return self._is_headless or super()._is_up()

    def __exit__(self, *args):
        self._host.kill()  # nsenter passes no signal on.
        super().__exit__(*args)


def _after_a_commit(server):
    start = recipe_of(server)
    version = server.ok("/commit", COMMIT)["weight_version"]
    put_recipe(server, start)
    # Each host has a snapshot of only its own share.
    server.ok("/perturbation/resume", {"base_version": version})
    assert "snapshot" not in "".join(re.findall("WARNING.*", server.log))
    found = version, server.generate(NONCES, **PREFILL), server.greedy(checks.PROMPT, 8)
    put_recipe(server, start)
    return found


def _chat(server):
    return network.chat(server, max_tokens=12, logprobs_mode="processed_logprobs")


def on_one_host(model):
    with Server(model, *FLAGS, env=ONE_PROCESS | UNCHECKED) as server:
        return SimpleNamespace(
            model=model,
            vectors=server.generate(NONCES, **PREFILL),
            chains=server.generate(NONCES, **DECODE),
            answer=network.answer(server, _chat(server)),
            committed=_after_a_commit(server),
        )


def _mined(server, receiver, shape):
    receiver.posts.clear()
    with server.mining(url=receiver.url, **shape):
        wait_until(lambda: {*NONCES} <= {a["nonce"] for a in receiver.artifacts()})
    # Its last callback must not pass for one of the next round.
    time.sleep(1)
    return receiver.artifacts()[: len(NONCES)]


def assert_is_as_one_host(server, alone, receiver):
    assert (server.path("prefill"), server.path("decode")) == ("fast", "fast")
    assert _mined(server, receiver, DECODE) == alone.chains
    verdict = server.validate(alone.chains, **DECODE)
    margins = [row["mismatch_margin_max"] for row in verdict["per_nonce"]]
    assert max(margins) < checks.MARGIN_TOLERANCE
    verdict = server.validate(checks.forged(alone.chains), **DECODE)
    assert verdict["fraud_detected"]

    for mode in "one-pass", "stepwise":
        body = _chat(server) | {"replay_mode": mode}
        network.assert_same(network.replay(server, body, alone.answer), alone.answer)
    network.assert_same(network.answer(server, _chat(server)), alone.answer)

    version, vectors, tokens = _after_a_commit(server)
    assert (version, tokens) == alone.committed[::2]
    assert worst_distance(vectors, alone.committed[1]) < TOLERANCE
    assert worst_distance(vectors, alone.vectors) > 10 * TOLERANCE
    # This comes last, to show that both hosts have their weights back.
    assert worst_distance(_mined(server, receiver, PREFILL), alone.vectors) < TOLERANCE


def assert_reports_a_loss(server, receiver, lose, shape):
    server.ok(f"{POW}/init/generate", server.body(url=receiver.url, **shape))
    wait_until(server.num_mined)
    start = time.monotonic()
    lose()
    wait_until(lambda: not server.is_healthy(), REPORT_SECONDS)
    print(f"unhealthy after {time.monotonic() - start:.0f} s")
    wait_until(lambda: "PoC round failed" in server.log)


@contextmanager
def with_nnodes(head, other, model, *flags):
    flags = *flags, "--nnodes=2", f"--master-addr={head.address}"
    with (
        OnHost(other, model, *flags, "--node-rank=1", "--headless"),
        OnHost(head, model, *flags) as server,
    ):
        yield server


def run(alone, start, flag, fault, shape):
    with ExitStack() as stack:
        head, other = stack.enter_context(namespaces.hosts(2))
        receiver = stack.enter_context(Receiver(namespaces.SWITCH))
        server = stack.enter_context(start(head, other, alone.model, flag))
        assert_is_as_one_host(server, alone, receiver)
        assert_reports_a_loss(server, receiver, getattr(other, fault), shape)
