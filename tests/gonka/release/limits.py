"""Seeded chat requests on either side of each limit of the guards."""

import random

from tests.gonka.release.models import CONTEXT
from tests.guards.poison import nested

VOCABULARY = 2048
_SIZES = [1, 127, 128, 129, 300, 1023, 1024, 1025]
_INTEGERS = [0, 1, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64, -1, -2, -(2**63) - 1]


def _ids(rng):
    ids = rng.sample(range(VOCABULARY), rng.choice(_SIZES))
    return ids + [VOCABULARY] * (rng.random() < 0.1)


def _words(rng):
    size = rng.choice([1, 16, 17, 127, 128])
    return [f"{i:0{size}}" for i in range(rng.choice([1, 60, 64, 129]))]


def _magnitude(rng):
    return rng.choice([0, 5e-324, 1.7e308] + [10.0 ** rng.randint(-46, 40)] * 9)


FIELDS = {
    "seed": lambda rng: rng.choice(_INTEGERS),
    "top_k": lambda rng: rng.choice(_INTEGERS),
    "max_tokens": lambda rng: rng.choice([CONTEXT - 300, 9, *_INTEGERS]),
    "min_tokens": lambda rng: rng.choice([1] * 9 + _INTEGERS),
    "top_logprobs": lambda rng: rng.choice([-1, 5, 20, 21, VOCABULARY + 1]),
    "prompt_logprobs": lambda rng: rng.choice([-1, 5, 20, 21, VOCABULARY + 1]),
    "repetition_penalty": _magnitude,
    "top_p": lambda rng: min(1, _magnitude(rng)),
    "min_p": lambda rng: min(1, _magnitude(rng)),
    "logit_bias": lambda rng: dict.fromkeys(
        map(str, _ids(rng)), rng.choice([1, -1]) * _magnitude(rng)
    ),
    "allowed_token_ids": _ids,
    "stop_token_ids": _ids,
    "bad_words": _words,
    "stop": lambda rng: rng.choice([["a"] * 5, list("abcd"), "a" * 5000]),
    "kv_transfer_params": lambda rng: nested(rng.choice([1, 63, 64])),
    "vllm_xargs": lambda rng: {
        rng.choice(["a", "kv_transfer_params"]): rng.choice(_INTEGERS)
    },
}


def requests(seed, count):
    rng = random.Random(seed)
    plain = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    bodies = []
    for _ in range(count):
        fields = rng.sample(list(FIELDS), rng.choice([1, 1, 2, 3]))
        body = plain | {field: FIELDS[field](rng) for field in fields}
        if "stop_token_ids" in body and rng.random() < 0.5:
            body["min_tokens"] = 1
        bodies.append(body)
    return bodies
