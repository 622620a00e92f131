"""What the fork is doing while it decodes. Each state leaves it as it was."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vllm.parity.client import Engine
from vllm.parity.errors import ParityError

_POW = "/api/v1/pow"
_PERTURBATION = {"seed": 0, "sigma": 0.01}
_SEQ_LEN = 32
_POLL_SECONDS = 0.1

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
    """Yields a wait for the round's next nonce, which proves that it is running."""

    def num_mined() -> int:
        if (stats := engine.call(f"{_POW}/status")["stats"]) is None:
            raise ParityError("the fork's round ended early")
        return stats["total_processed"]

    def wait_for_nonce() -> None:
        before, deadline = num_mined(), time.monotonic() + timeout
        while num_mined() == before:
            if time.monotonic() > deadline:
                raise ParityError("the fork mined no nonce within --timeout")
            time.sleep(_POLL_SECONDS)

    seq_len = min(_SEQ_LEN, engine.max_model_len - 1)
    engine.call(
        f"{_POW}/init/generate",
        {
            "block_hash": "parity",
            "block_height": 0,
            "public_key": "parity",
            "node_id": 0,
            "node_count": 1,
            "batch_size": 2,  # Short steps, so that many come between chat's.
            "params": {"model": engine.model, "seq_len": seq_len},
        },
    )
    try:
        yield wait_for_nonce
        wait_for_nonce()
    finally:
        engine.call(f"{_POW}/stop", {})


@contextmanager
def perturbed(engine: Engine) -> Iterator[None]:
    reply = engine.call("/perturb", _PERTURBATION)
    try:
        if not reply["changed_share"]:
            raise ParityError("the perturbation changed no weight, so proves nothing")
        yield
    finally:
        engine.call("/restore", _PERTURBATION)
