"""What the workers' samplers would reject, overflow or turn into NaN."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import VllmConfig
from vllm.fork.seeds import valid_seeds
from vllm.guards import dead_ends
from vllm.guards.refusal import Refusal
from vllm.sampling_params import SamplingParams, _exceeds_json_nesting

# These are the widths of the samplers' tables, in both model runners.
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 1024
MAX_MASKED_STOP_IDS = 1024
# Under either repetition penalty a logit of 1e4 stays finite, even at the lowest
# temperature of 0.01.
MIN_PENALTY, MAX_PENALTY = 1e-30, 1e30
# Deeper values would overflow the stack as a step is pickled for the workers.
MAX_NESTING = 64
_INT32_MAX = 2**31 - 1


def safe_penalty(penalty: float) -> float:
    """One that samples the same token with the same logprobs, and cannot overflow.

    At either end of the range, a repeated token's logit is already as good as 0 or as
    infinite.
    """
    return min(max(penalty, MIN_PENALTY), MAX_PENALTY)


def violations(params: SamplingParams, config: VllmConfig) -> Iterator[Refusal]:
    """`params` must hold the model's end-of-sequence ids and tokenised bad words."""
    vocab_size = config.model_config.get_vocab_size()
    yield from _seed(params, config.features.strict_seeds)
    yield from _counts(params, config.model_config.max_model_len, vocab_size)
    yield from _lists(params, vocab_size)
    yield from _magnitudes(params)
    yield from _extra_args(params)
    if dead_ends.leaves_no_token(params, [], 0, vocab_size):
        yield dead_ends.refusal(params)


def _seed(params: SamplingParams, strict: bool) -> Iterator[Refusal]:
    valid = valid_seeds(strict)
    seed = -1 if params._seed_was_minus_one else params.seed
    if seed is not None and not valid.start <= seed < valid.stop:
        rule = f"must be from {valid.start} to {valid.stop - 1}"
        yield Refusal.of("seed", rule + " under --strict-seeds" * strict)


def _counts(
    params: SamplingParams, max_model_len: int, vocab_size: int
) -> Iterator[Refusal]:
    # The workers add the prompt's length to it, in int32.
    most_tokens = _INT32_MAX - max_model_len
    for field, limit in (
        ("max_tokens", most_tokens),
        ("min_tokens", most_tokens),
        ("logprobs", vocab_size),
        ("prompt_logprobs", vocab_size),
    ):
        if (getattr(params, field) or 0) > limit:
            yield Refusal.of(field, f"must be at most {limit}")


def _lists(params: SamplingParams, vocab_size: int) -> Iterator[Refusal]:
    for field, limit in (
        ("allowed_token_ids", MAX_ALLOWED_TOKEN_IDS),
        ("logit_bias", MAX_LOGIT_BIASES),
    ):
        if (size := len(getattr(params, field) or ())) > limit:
            yield Refusal.of(field, f"may have at most {limit} entries, not {size}")

    for ids, limit, when in (
        (params.stop_token_ids, envs.VLLM_MAX_STOP_TOKEN_IDS, ""),
        (
            params.min_tokens and params.all_stop_token_ids,
            MAX_MASKED_STOP_IDS,
            " when min_tokens is set",
        ),
    ):
        if ids and len(ids) > limit:
            yield Refusal.of(
                "stop_token_ids",
                f"and the model's end-of-sequence ids may number at most {limit}"
                f"{when}, not {len(ids)}",
            )

    # Upstream checks bad words against the tokenizer, whose vocabulary may be larger
    # than the model's.
    if any(max(word) >= vocab_size for word in params.bad_words_token_ids or ()):
        yield Refusal.of("bad_words", f"must tokenise to ids below {vocab_size}")


def _magnitudes(params: SamplingParams) -> Iterator[Refusal]:
    if not MIN_PENALTY <= params.repetition_penalty <= MAX_PENALTY:
        rule = f"must be from {MIN_PENALTY:g} to {MAX_PENALTY:g}"
        yield Refusal.of("repetition_penalty", rule)
    # There is no floor: minus infinity is a common way to ban a token.
    limit = dead_ends.MAX_BIAS * min(1.0, params.repetition_penalty)
    if not all(bias <= limit for bias in (params.logit_bias or {}).values()):
        yield Refusal.of("logit_bias", f"values must be numbers up to {limit:g}")


def _extra_args(params: SamplingParams) -> Iterator[Refusal]:
    for key in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance((params.extra_args or {}).get(key), dict | None):
            yield Refusal.of("extra_args", f"(vllm_xargs) must give {key} as an object")
    if params.extra_args and _exceeds_json_nesting(params.extra_args, MAX_NESTING):
        rule = f"(vllm_xargs, *_transfer_params) may nest at most {MAX_NESTING} deep"
        yield Refusal.of("extra_args", rule)
