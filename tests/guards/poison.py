"""Requests that kill, hang or fool stock vLLM 0.35.0, and some near them that do not.

Token ids and words are those of the tiny models, whose tokens are single bytes.
"""

from dataclasses import dataclass

EOS, A, B = 2, 64, 65
STOP_IDS = list(range(100, 228))


@dataclass(frozen=True)
class Case:
    route: str
    body: dict
    blames: str | None = None
    """What the 400 must say. None if the request must run."""


def completion(blames=None, **fields):
    body = {"prompt": "Hello there", "max_tokens": 3, "return_token_ids": True}
    return Case("/v1/completions", body | fields, blames)


def chat(blames=None, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    return Case("/v1/chat/completions", body | fields, blames)


def generate(blames=None, token_ids=(5, 6, 7), **fields):
    body = {"token_ids": token_ids, "sampling_params": {"max_tokens": 3} | fields}
    return Case("/inference/v1/generate", body, blames)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


REFUSED = {
    "seed_2p63": generate(f"seed must be from {-(2**63)} to {2**63 - 1}", seed=2**63),
    "min_max_tokens_2p31": generate(
        "max_tokens must be at most 214748", max_tokens=2**31, min_tokens=2**31
    ),
    "repetition_penalty_1e39": completion(
        r"repetition_penalty .* 1e\+30", repetition_penalty=1e39
    ),
    "rep_tiny": completion("repetition_penalty .* 1e-30", repetition_penalty=1e-300),
    "bias_inf_min_p": generate(
        "repetition_penalty",
        logit_bias={"100": 1e300, "101": -1e300},
        min_p=0.5,
        top_k=3,
        repetition_penalty=1e-300,
    ),
    "bias_inf": generate(r"logit_bias .* 1e\+34", logit_bias={"100": 1e300}),
    "allowed_1025": completion(
        "allowed_token_ids .* at most 1024", allowed_token_ids=[7] * 1025
    ),
    "allowed_eos_min_tokens": completion(
        "allowed_token_ids and min_tokens",
        allowed_token_ids=[EOS],
        min_tokens=3,
        logprobs=1,
    ),
    "allowed_all_bad_words": chat(
        "allowed_token_ids and bad_words",
        allowed_token_ids=[A],
        bad_words=["a"],
        logprobs=True,
    ),
    "allowed_stop_min_tokens_top_p": completion(
        "allowed_token_ids and min_tokens",
        allowed_token_ids=[100],
        stop_token_ids=[100],
        min_tokens=3,
        top_p=0.9,
        top_k=5,
    ),
    "allowed_banned_by_bias": generate(
        "allowed_token_ids and logit_bias",
        allowed_token_ids=[100],
        logit_bias={"100": -1e300},
    ),
    "top_k_2p64": completion(r"top_k .* 2\*\*64", top_k=2**64),
    "stream_interval_2p64": completion("stream_interval .* 2", stream_interval=2**64),
    "schema_big_int": chat(
        r"structured_outputs .* 2\*\*64",
        structured_outputs={"json": {"type": "integer", "maximum": 10**20}},
    ),
    "stop_surrogate": completion("stop .* surrogate", stop=["\ud83d"]),
    "bad_words_surrogate": completion("bad_words", bad_words=["\ud83d"]),
    "reqid_surrogate": completion("request_id .* surrogate", request_id="\ud83d"),
    "trace_empty": generate("trace_decode_token_ids", trace_decode_token_ids=[]),
    "xargs_kv_str": completion(
        "kv_transfer_params as an object", vllm_xargs={"kv_transfer_params": "x"}
    ),
    "kv_params_deep": completion("at most 64 deep", kv_transfer_params=nested(200)),
}

# These are admitted, and fail as they reach a position that has no token.
DEAD_ENDS = {
    "choice_vs_allowed": chat(
        "allowed_token_ids and structured_outputs",
        structured_outputs={"choice": ["yes", "no"]},
        allowed_token_ids=[100],
    ),
    "choice_vs_bad_words": chat(
        "structured_outputs and bad_words",
        structured_outputs={"choice": ["a"]},
        bad_words=["a"],
    ),
    # Token 0, which an empty row gives, is the one that this grammar wants.
    "choice_of_token_0_vs_allowed": chat(
        "allowed_token_ids and structured_outputs",
        structured_outputs={"choice": ["!"]},
        allowed_token_ids=[100],
    ),
    "grammar_left_rec": chat(
        "structured_outputs", structured_outputs={"grammar": "root ::= root"}
    ),
    "schema_self_ref": chat(
        "structured_outputs", structured_outputs={"json": {"$ref": "#"}}
    ),
    "bad_word_at_second_token": completion(
        "allowed_token_ids and bad_words at output position 1",
        allowed_token_ids=[A],
        bad_words=["aa"],
        logprobs=1,
        seed=1,
        n=2,
    ),
}

RUNNING = {
    "seed_int64_max_n2": completion(seed=2**63 - 1, n=2),
    "seed_neg2_n3": completion(seed=-2, n=3),
    "temperature_1e-40_n2": completion(temperature=1e-40, n=2),
    "stop_ids_128_min_tokens": completion(stop_token_ids=STOP_IDS, min_tokens=1),
    "top_k_2p63": completion(top_k=2**63 - 1),
    "prompt_overrun": generate(token_ids=[5] * 1022, max_tokens=50, min_tokens=50),
    "one_token_left": completion(allowed_token_ids=[A, B], bad_words=["a"]),
    "choice_ends_before_min_tokens": completion(
        structured_outputs={"choice": ["a"]}, allowed_token_ids=[A, EOS], min_tokens=3
    ),
}

# These need a vocabulary above 1,024 and two end-of-sequence ids.
REFUSED_BY_A_WIDE_MODEL = {
    "logit_bias_1025": completion(
        "logit_bias .* at most 1024", logit_bias=dict.fromkeys(range(1025), 1)
    ),
    "eos2_stop_ids_128": completion(
        "stop_token_ids .* at most 128, not 129", stop_token_ids=STOP_IDS
    ),
}
