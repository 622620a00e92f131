"""The states in which the fork is compared with plain vLLM.

It is idle, mining, or restored after a perturbation. Each state leaves the server as it
found it.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from vllm.fork.commands.report import CommandError
from vllm.parity.client import Engine

_POW = "/api/v1/pow"
_PERTURBATION = {"seed": 0, "sigma": 0.01}
_SEQ_LEN = 32
_POLL_SECONDS = 0.1
_NUM_MINERS = 2  # One has a job in the engine while the other sends its next.

# The flags that a server needs for each state. With a PoC share of 0.5, chat and PoC
# steps alternate.
FLAGS = {
    "idle": [],
    "mining": ["--enable-poc", "--poc-priority=chat", "--poc-share=0.5"],
    "restored": ["--enable-perturb"],
}


def flags(states: Sequence[str]) -> list[str]:
    return [flag for state in states for flag in FLAGS[state]]


@contextmanager
def mining(engine: Engine, timeout: float) -> Iterator[Callable[[], None]]:
    """Keep the fork mining. Yields a function that waits for the next job to end.

    That wait proves that nonces are running. No round is started, because only /stop
    ends a round, and that cancels other clients' jobs too.
    """
    seq_len = min(_SEQ_LEN, engine.max_model_len - 1)
    job = {
        "block_hash": "parity",
        "block_height": 0,
        "public_key": "parity",
        "node_id": 0,
        "node_count": 1,
        "batch_size": 1,  # Short steps, so that many come between chat's.
        "params": {"model": engine.model, "seq_len": seq_len},
        "nonces": list(range(8)),
        "wait": True,
    }
    mined, stopped = threading.Event(), threading.Event()

    def mine() -> None:
        while not stopped.is_set():
            engine.call(f"{_POW}/generate", job, needs="artifacts")
            mined.set()

    def wait_for_nonce() -> None:
        mined.clear()
        deadline = time.monotonic() + timeout
        while not mined.wait(_POLL_SECONDS):
            for miner in miners:
                if miner.done():
                    miner.result()  # Raises its error.
            if time.monotonic() > deadline:
                raise CommandError("the fork mined no nonce within --timeout")

    with ThreadPoolExecutor(_NUM_MINERS) as pool:
        miners = [pool.submit(mine) for _ in range(_NUM_MINERS)]
        try:
            yield wait_for_nonce
            wait_for_nonce()
        finally:
            stopped.set()


@contextmanager
def perturbed(engine: Engine) -> Iterator[None]:
    reply = engine.call("/perturb", _PERTURBATION, needs="changed_share")
    try:
        if not reply["changed_share"]:
            raise CommandError("the perturbation changed no weight, so proves nothing")
        yield
    finally:
        engine.call("/restore", _PERTURBATION, needs="status")
