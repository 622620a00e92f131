"""Whatever its sampling fields hold, a request is refused or runs."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.guards.company import Company
from tests.guards.poison import EOS, STOP_IDS, A, B, generate, nested
from vllm.sampling_params import SamplingParams

EDGES = [
    sign * (2**bits + d) for bits in (31, 63, 64) for d in (-1, 0) for sign in (1, -1)
]
ints = st.integers(-2, 4) | st.sampled_from(EDGES)
TINY_AND_HUGE = [0, 1e-300, 1e-40, 1e-30, 1e-6, 1e-3, 1, 1e30, 1e34, 1e39, -1e39, 1e300]
reals = st.floats(0, 1) | st.sampled_from(TINY_AND_HUGE)
ids = st.sampled_from([0, EOS, A, B, 255])
id_lists = st.lists(ids, max_size=3) | st.sampled_from([[256], [7] * 1025, STOP_IDS])
words = st.lists(st.sampled_from(["a", "b", "aa", "ab", "!", "\ud83d"]), max_size=3)
GRAMMARS = [
    {"choice": ["a", "ab"]},
    {"regex": "[ab]+"},
    {"regex": ""},
    {"grammar": "root ::= root"},
    {"json": {"$ref": "#"}},
    {"json_object": True},
]
FIELDS = {
    **dict.fromkeys(
        "presence_penalty frequency_penalty repetition_penalty temperature top_p "  # noqa: SIM905
        "min_p".split(),
        reals,
    ),
    **dict.fromkeys(
        "n top_k seed max_tokens min_tokens logprobs prompt_logprobs stream_interval "  # noqa: SIM905
        "prompt_logprob_start output_text_buffer_length thinking_token_budget "
        "routed_experts_prompt_start output_kind".split(),
        ints,
    ),
    **dict.fromkeys(
        "watermarking ignore_eos flat_logprobs detokenize skip_special_tokens "  # noqa: SIM905
        "spaces_between_special_tokens include_stop_str_in_output skip_clone "
        "skip_reading_prefix_cache".split(),
        st.booleans(),
    ),
    **dict.fromkeys(
        "stop_token_ids logprob_token_ids allowed_token_ids "  # noqa: SIM905
        "trace_decode_token_ids".split(),
        id_lists,
    ),
    "stop": words,
    "bad_words": words,
    "logit_bias": st.dictionaries(ids, reals, max_size=3),
    "prompt_logprob_token_ids": st.lists(st.lists(ids | ints, max_size=2), max_size=3),
    "structured_outputs": st.sampled_from(GRAMMARS),
    "repetition_detection": st.fixed_dictionaries(
        dict.fromkeys(["max_pattern_size", "min_count"], ints)
    ),
    "extra_args": st.dictionaries(
        st.sampled_from(["kv_transfer_params", "kv_cache_report_mode", "other"]),
        ints | words | st.sampled_from([{}, nested(200)]),
        max_size=2,
    ),
}
# Fields that a later vLLM, or this fork, adds get a bit of everything.
ANYTHING = ints | reals | words | id_lists | st.booleans()
PUBLIC = [name for name in SamplingParams.__struct_fields__ if name[0] != "_"]
# The context ends after three tokens, whatever `max_tokens` says.
LONG_PROMPT = [5] * 1021


@st.composite
def sampling_fields(draw, names):
    chosen = draw(st.lists(st.sampled_from(names), min_size=1, max_size=5, unique=True))
    return {name: draw(FIELDS.get(name, ANYTHING)) for name in chosen}


def fuzz(server, names, num_examples):
    statuses = []

    @settings(max_examples=num_examples, suppress_health_check=list(HealthCheck))
    @given(sampling_fields(names))
    def is_refused_or_runs(fields):
        prompt = LONG_PROMPT if fields.get("max_tokens", 0) > 4 else [5, 6, 7]
        case = generate(token_ids=prompt, **fields)
        reply = company.post(case.route, case.body)
        statuses.append(reply.status_code)
        assert reply.status_code in (200, 400), reply.text
        if reply.ok and not fields.get("trace_decode_token_ids"):
            for choice in reply.json()["choices"]:
                allowed = fields.get("allowed_token_ids", range(256))
                assert choice["token_ids"]
                assert set(choice["token_ids"]) <= set(allowed)

    with Company(server, num_tokens=6) as company:
        is_refused_or_runs()
    assert min(statuses.count(200), statuses.count(400)) > num_examples / 10


def test_every_field_with_a_strategy_exists():
    assert FIELDS.keys() <= set(PUBLIC)


def test_each_request_is_refused_or_runs(served):
    # The CPU runner compiles a kernel for `min_p`, which takes half a minute.
    fuzz(served, [name for name in PUBLIC if name != "min_p"], 100)


@pytest.mark.slow
def test_each_of_many_requests_is_refused_or_runs(served):
    fuzz(served, PUBLIC, 250)


@pytest.mark.slow
def test_each_request_is_refused_or_runs_on_the_gpu_runner(served_on_gpu_runner):
    # Upstream's kernel for these two fails under Triton's interpreter.
    names = [name for name in PUBLIC if name not in ("top_p", "top_k")]
    fuzz(served_on_gpu_runner, names, 25)
