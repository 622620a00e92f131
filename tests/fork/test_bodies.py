"""The weighing of a body, against what CPython really allocates."""

import json
import tracemalloc
from typing import Any

import pytest
from pydantic_core import from_json

from vllm.fork import bodies
from vllm.fork.bodies import MAX_CONTAINERS, BodyError, JsonBody, parsed_size
from vllm.perturb.state import Term
from vllm.poc.service.schemas import MAX_NONCES, GenerateRequest, Params

COUNT = 20_000
SHAPES = {
    "points": [7] * COUNT,
    "ids": list(range(300, COUNT)),
    "negative": [-9] * COUNT,
    "floats": [1.5, 1e30] * COUNT,
    "arrays": [[]] * COUNT,
    "objects": [{"tokens": [1]}] * COUNT,
    "strings": [f"s{n}" for n in range(COUNT)],
    "keys": {f"k{n}": 0 for n in range(COUNT)},
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_covers_the_parsed_body(shape, indent):
    raw = json.dumps(SHAPES[shape], indent=indent).encode()
    tracemalloc.start()
    try:
        parsed = from_json(raw)
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert parsed == SHAPES[shape]
    assert size <= parsed_size(raw) + len(raw)


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [(b"[]", MAX_CONTAINERS, "arrays and objects"), (b"-9", 10**6, "too many values")],
)
def test_a_body_that_would_swell_is_refused_unparsed(item, count, cause):
    with pytest.raises(BodyError, match=cause) as caught:
        JsonBody(Any).parse(b"[" + (item + b",") * count + b"not JSON")
    assert caught.value.http_status == 413


@pytest.mark.parametrize(
    "answer", [{"vector_b64": "A" * 32}, {"vector_b64": "", "k_points_steps": [1, 2]}]
)
def test_the_largest_and_densest_validations_are_let_in(answer):
    nonces = list(range(MAX_NONCES))
    body = {"block_hash": "b", "block_height": 1, "public_key": "k", "nonces": nonces}
    body |= {"node_id": 0, "node_count": 1, "params": {"model": "m", "seq_len": 8}}
    body["validation"] = {"artifacts": [{"nonce": n} | answer for n in nonces]}
    raw = json.dumps(body, separators=(",", ":")).encode()
    assert GenerateRequest.parse(raw).nonces == nonces


@pytest.mark.parametrize(
    ("schema", "valid"),
    [(Term, {"seed": 1, "sigma": 1}), (Params, {"model": "m", "seq_len": 1})],
)
def test_many_unknown_keys_make_one_error(schema, valid):
    with pytest.raises(BodyError) as caught:
        JsonBody(schema).validate(SHAPES["keys"] | valid)
    assert caught.value.message == "k0: Extra inputs are not permitted"


@pytest.mark.parametrize("indent", [None, 1])
def test_a_body_parsed_in_pieces_is_the_same(monkeypatch, indent):
    monkeypatch.setattr(bodies, "MAX_PIECE_BYTES", 100)
    items = [{"nonce": n, "points": [n, 1.5, "é", None]} for n in range(9)]
    stored = [items[:1], {"commit": items}, []]
    body = {"a": 1, "validation": {"artifacts": items}, "stored": stored}
    raw = b" " + json.dumps(body, indent=indent).encode()
    assert JsonBody(Any).parse(raw) == body
    with pytest.raises(BodyError, match="not JSON"):
        JsonBody(Any).parse(raw[:-1])
    with pytest.raises(BodyError, match="not JSON"):
        JsonBody(Any).parse(b'{"a":' + b"[" * 99_999)
    with pytest.raises(BodyError, match="one value is larger"):
        JsonBody(Any).parse(json.dumps({"a": [{}, *range(99)]}).encode())
