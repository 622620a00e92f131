"""What the fork is doing while it decodes. Each state leaves it as it was."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from vllm.parity.client import Engine
from vllm.parity.errors import ParityError

_POW = "/api/v1/pow"
_PERTURBATION = {"seed": 0, "sigma": 0.01}
_SEQ_LEN = 32
_POLL_SECONDS = 0.1
_NUM_MINERS = 2  # One has a job in the engine while the other sends its next.

# What a server needs for each state. With that share, steps of both kinds alternate.
FLAGS = {
    "idle": [],
    "mining": ["--enable-poc", "--poc-priority=chat", "--poc-share=0.5"],
    "restored": ["--enable-perturb"],
}


def flags(states: Sequence[str]) -> list[str]:
    return [flag for state in states for flag in FLAGS[state]]


@contextmanager
def mining(engine: Engine, timeout: float) -> Iterator[Callable[[], None]]:
    """Yields a wait for the next job's end, which proves that nonces are running.

    It sends waited-for jobs and starts no round: only /stop ends a round, and that
    cancels other clients' jobs too.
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
            engine.call(f"{_POW}/generate", job)
            mined.set()

    def wait_for_nonce() -> None:
        mined.clear()
        deadline = time.monotonic() + timeout
        while not mined.wait(_POLL_SECONDS):
            for miner in miners:
                if miner.done():
                    miner.result()  # Raises its error.
            if time.monotonic() > deadline:
                raise ParityError("the fork mined no nonce within --timeout")

    with ThreadPoolExecutor(_NUM_MINERS) as pool:
        miners = [pool.submit(mine) for _ in range(_NUM_MINERS)]
        try:
            yield wait_for_nonce
            wait_for_nonce()
        finally:
            stopped.set()


@contextmanager
def perturbed(engine: Engine) -> Iterator[None]:
    reply = engine.call("/perturb", _PERTURBATION)
    try:
        if not reply["changed_share"]:
            raise ParityError("the perturbation changed no weight, so proves nothing")
        yield
    finally:
        engine.call("/restore", _PERTURBATION)
