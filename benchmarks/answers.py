"""Chat requests for the replay benchmarks, and the network's comparison of logprobs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import numpy as np
import requests

from benchmarks.detection import MODEL
from tests.support.server import ONE_PROCESS, Server
from vllm.gonka import scoring

Json = dict[str, Any]
BATCH = 64
# Shorter answers count as this long, which makes their distance smaller.
_LEAST_LENGTH = 100
_FORMS = [
    "Write a long essay about {}.",
    "Tell a long story that involves {}.",
    "Explain {} to a child, in detail.",
    "Write a long letter to a friend about {}.",
]
_SUBJECTS = """volcanoes, chess, the postal service, sleep, bridges, jazz, honey bees,
inflation, the Moon, bread, ancient Rome, computer viruses, rivers, friendship,
vaccines, railways, poetry, deserts, elections, whales, electricity, gardening,
libraries, football, glaciers, photography, tea, black holes, maps, bicycles,
rainforests, money, the printing press, cats, sorting algorithms, opera, storms,
pirates, recycling, prime numbers"""
SUBJECTS = [" ".join(subject.split()) for subject in _SUBJECTS.split(",")]


def prompts(subjects: list[str]) -> list[str]:
    """Four for each subject, in an order that keeps any first few varied."""
    return [
        _FORMS[(turn + index) % len(_FORMS)].format(subject)
        for turn in range(len(_FORMS))
        for index, subject in enumerate(subjects)
    ]


def request(prompt: str, length: int) -> Json:
    """As the network sends it, for an answer of exactly `length` tokens."""
    return {
        "model": MODEL,
        "messages": [{"role": "user", "content": prompt}],
        "seed": int.from_bytes(sha256(prompt.encode()).digest()[:8], "little") >> 1,
        "temperature": 0.7,
        "min_tokens": length,
        "max_tokens": length,
        "logprobs": True,
        "top_logprobs": 5,
        "logprobs_mode": "processed_logprobs",
        "return_token_ids": True,
    }


def claim(reply: Json) -> Json:
    tokens = [{"token": str(i)} for i in reply["choices"][0]["token_ids"]]
    return {"enforced_tokens": {"tokens": tokens}}


def serve(checkpoint: str, dtype: str, *flags: str, env: Json | None = None) -> Server:
    """Every server claims to run MODEL, as a cheating host would."""
    return Server(
        checkpoint,
        *(f"--served-model-name={MODEL}", f"--tokenizer={MODEL}", f"--dtype={dtype}"),
        *("--enable-replay", "--sampling-noise=philox"),
        *(f"--max-num-seqs={BATCH}", "--kv-cache-memory-bytes=2G", *flags),
        env=ONE_PROCESS | (env or {}),
    )


def ask(
    server: Server, bodies: Iterable[Json], path: str = "/v1/chat/completions"
) -> list[Json]:
    def post(body: Json) -> Json:
        reply = requests.post(server.url + path, json=body, timeout=3600)
        if not reply.ok:
            raise SystemExit(f"{path} answered {reply.status_code}: {reply.text}")
        return reply.json()

    with ThreadPoolExecutor(BATCH) as pool:
        return list(pool.map(post, bodies))


def _distance(claimed: Json, found: Json) -> float:
    tops = (
        {top["token"]: top["logprob"] for top in position["top_logprobs"]}
        for position in (claimed, found)
    )
    return scoring.distance(*tops)


def similarities(executed: Json, replayed: Json) -> np.ndarray:
    """The similarity of the answer's first token, first two tokens, and so on."""
    rows = (
        reply["choices"][0]["logprobs"]["content"] for reply in (executed, replayed)
    )
    totals = np.cumsum([_distance(*pair) for pair in zip(*rows, strict=True)])
    return 1 - totals / np.maximum(np.arange(1, len(totals) + 1), _LEAST_LENGTH)
