import asyncio
import json
from contextlib import suppress
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm.replay.service import claim

_KEYS = st.sampled_from(["tokens", "token", "top_tokens"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("-0123x٣ "),
    lambda inner: st.lists(inner) | st.dictionaries(_KEYS, inner),
    max_leaves=8,
)
_CLAIMS = _JSON | st.fixed_dictionaries(
    {"tokens": st.lists(st.dictionaries(_KEYS, _JSON), max_size=3)}
)


def with_top(top_tokens):
    return {"tokens": [{"token": "9", "top_tokens": top_tokens}]}


def read(value, *most):
    mode = asyncio.run(claim.guess_mode(value))
    try:
        return mode, asyncio.run(claim.token_ids(value, *most)).tolist()
    except claim.BadClaim as error:
        return mode, f"{error.blames}: {error.message}"


@given(_CLAIMS)
def test_any_json_gives_ids_or_a_bad_claim_whether_parsed_or_not(value):
    mode, ids = read(value)
    assert mode in ("raw_logprobs", "processed_logprobs")
    with suppress(ValueError):  # JSON has no NaN, so such a claim comes parsed.
        text = json.dumps(value, allow_nan=False).encode()
        assert read(msgspec.Raw(text)) == (mode, ids)
    if isinstance(ids, str):
        return
    assert ids == [int(entry["token"]) for entry in value["tokens"]]
    assert all(token_id >= 0 for token_id in ids)


_ENTRIES = st.fixed_dictionaries(
    {"token": st.sampled_from(["7", "0012", 5, "9" * 18, "x", "1 2", -1])},
    optional={
        "top_tokens": st.sampled_from([["1"], ['},{"token":"3"},{'], [{}, {}]]),
        "tokens": st.just([{"token": "1"}, {"token": "2"}]),
    },
)


@given(st.lists(_ENTRIES, max_size=8), st.integers(0, 60), st.sampled_from([None, 1]))
def test_a_claim_reads_the_same_wherever_its_text_is_cut(entries, size, indent):
    value = {"tokens": [{"token": "1"}] * 3 + entries, "more": [{}, {}]}
    with patch.object(claim, "_BLOCK_BYTES", size):
        text = json.dumps(value, indent=indent).encode()
        assert read(msgspec.Raw(text)) == read(value)
        assert read(msgspec.Raw(text), 5) == read(value, 5)
        assert read(msgspec.Raw(text), 3)[1] == [1] * 3


@pytest.mark.parametrize("token", ["", " 1", "1\n", "1_0", "٣", "9" * 5000, True, 1.0])
def test_a_token_is_a_plain_decimal(token):
    value = {"tokens": [{"token": "1"}] * 3000 + [{"token": token}]}
    value["tokens"] *= 2
    for form in value, msgspec.Raw(json.dumps(value).encode()):
        with pytest.raises(claim.BadClaim, match=r"tokens\[3000\].token"):
            asyncio.run(claim.token_ids(form))


@pytest.mark.parametrize(
    ("top_tokens", "mode"),
    [
        (["3", "0"] + ["4"] * 8, "processed_logprobs"),
        (["3"] + ["4"] * 9, "raw_logprobs"),
        (["0"] * 9, "raw_logprobs"),
        (["0"] * 9 + ["word"], "raw_logprobs"),
        (None, "raw_logprobs"),
    ],
)
def test_processed_needs_over_a_tenth_of_ten_ids_below_four(top_tokens, mode):
    assert asyncio.run(claim.guess_mode(with_top(top_tokens))) == mode
