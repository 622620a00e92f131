from hypothesis import given
from hypothesis import strategies as st
from tinker.proto.response_conv import deserialize_sample_response

from vllm.tinker import wire

tokens = st.integers(0, 2**31 - 1)
logprobs = st.floats(-9999, 0, width=32)
pairs = st.tuples(tokens, logprobs).map(list)
sequences = st.builds(
    lambda pairs, repeats, reason: {
        "tokens": [token for token, _ in pairs] * repeats,
        "logprobs": [logprob for _, logprob in pairs] * repeats,
        "stop_reason": reason,
    },
    st.lists(pairs, min_size=1, max_size=4),
    st.sampled_from([1, 32, 4096]),  # Lengths of one, two and three bytes.
    st.sampled_from(["stop", "length"]),
)


def per_position(values):
    return st.none() | st.lists(values, max_size=4).map(lambda rest: [None, *rest])


@given(
    st.lists(sequences, min_size=1, max_size=3),
    per_position(logprobs),
    per_position(st.lists(pairs, min_size=1, max_size=3)),
)
def test_the_sdk_reads_back_what_was_encoded(sequences, prompt_logprobs, top):
    result = {
        "sequences": sequences,
        "prompt_logprobs": prompt_logprobs,
        "topk_prompt_logprobs": top,
    }
    read = deserialize_sample_response(wire.encode(result))
    assert [
        {"tokens": s.tokens, "logprobs": s.logprobs, "stop_reason": s.stop_reason}
        for s in read.sequences
    ] == sequences
    assert read.prompt_logprobs == prompt_logprobs
    assert read.topk_prompt_logprobs == (
        top and [row and list(map(tuple, row)) for row in top]
    )
