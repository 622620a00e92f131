"""Recipes as files: those of each release, and what tools and people do to them."""

import json
import random
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm.perturb import recipes
from vllm.perturb.errors import BadInput, Refusal
from vllm.perturb.history import TERM, Entry, History, encode, version_of
from vllm.perturb.state import MAX_COMMIT_TERMS, Term

SAMPLES = {
    "perturbation.json": "perturb-625b0579edd930df",
    "commits.json": "perturb-84555a1910fb2169",
    "recipe-spelt.json": "perturb-3cbaa91d23f40b9e",
    "recipe-encoded.json": "perturb-3cbaa91d23f40b9e",
}
TERMS = st.lists(
    st.builds(
        Term,
        seed=st.integers(0, 2**64 - 1),
        sigma=st.floats(0, 1000) | st.just(1.0),
        negate=st.booleans(),
        rank=st.none() | st.integers(1, 64),
    ),
    max_size=4,
)


def sample(name):
    return Path(__file__).with_name(name).read_text()


START = recipes.parse(sample("commits.json").encode())
EMPTY = History(START.settings, START.commits)


def read(text, encoding="utf-8"):
    return recipes.history_of(recipes.parse(text.encode(encoding)))


def written(history):
    return recipes.recipe_of(history, START).model_dump_json(exclude_defaults=True)


def through_doubles(text):
    """As jq 1.6 and JavaScript print what they have read."""

    def number(digits):
        value = Decimal(repr(float(digits)))
        return int(value) if value == int(value) else float(value)

    return json.dumps(json.loads(text, parse_int=number, parse_float=number), indent=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SAMPLES)
def test_each_releases_recipes_open(name, encoding):
    text = sample(name).replace("\n", "\r\n")
    assert version_of(read(text, encoding).digest) == SAMPLES[name]


@given(st.lists(st.tuples(TERMS, st.booleans()), max_size=4), TERMS)
def test_a_recipe_survives_tools_that_round_numbers(stored, terms):
    entries = [Entry(encode(each), is_commit) for each, is_commit in stored]
    history = EMPTY.with_entries(entries).with_terms(terms)
    again = read(through_doubles(written(history)))
    assert again.digest == history.digest
    assert [e.steps for e in again.entries] == [e.steps for e in history.entries]


def test_an_old_recipe_whose_seeds_were_rounded_is_refused():
    rng, old = random.Random(0), json.loads(sample("commits.json"))
    for seeds in ([rng.getrandbits(64) for _ in range(8)], [10**19, 2**63], [10**18]):
        text = json.dumps(old | {"terms": [{"seed": s, "sigma": 0.1} for s in seeds]})
        assert [term.seed for term in read(text).terms] == seeds
        if len(seeds) > 1:
            with pytest.raises(BadInput, match="look rounded"):
                read(through_doubles(text))


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("spelt", '"checkpoint"', '"checkpiont"', "checkpiont: Extra"),
        ("spelt", '"weight_version"', '"version"', "version: Extra"),
        ("spelt", '"commits"', '"Commits"', "Commits: Extra"),
        ("spelt", '"name"', '"id": 1, "name"', "checkpoint.id: Extra"),
        ("spelt", '"negate"', '"negated"', r"stored\.0\.commit\.\d\.negated: Extra"),
        ("spelt", '"18446744073709551615"', "18446744073709550000", "was changed"),
        ("spelt", '"visual": false', '"visual": true', "was changed"),
        ("spelt", '"stored": [', '"stored": [7, ', r"stored\.0"),
        ("spelt", '"stored": [', '"stored": ', "not a JSON object"),
        ("encoded", '"commit": "', '"commit": "AAAA', "not the base64 of terms"),
        ("encoded", '"commit": "', '"commit": "' + "/" * 68, "out of range"),
    ],
)
def test_a_changed_recipe_is_refused(name, old, new, cause):
    with pytest.raises(BadInput, match=cause):
        read(sample(f"recipe-{name}.json").replace(old, new))


@pytest.mark.parametrize(("count", "size"), [(1100, 59), (112, 4096), (2, 32_768)])
def test_whatever_is_written_is_read(count, size):
    rng, rows = np.random.default_rng(0), np.ones((count, size), TERM)
    rows["seed"] = rng.integers(2**64, size=rows.shape, dtype=np.uint64)
    rows["sigma"] = rng.normal(0, 1e-4, rows.shape)
    history = EMPTY.with_entries([Entry(row.tobytes(), True) for row in rows])
    assert read(written(history)) == history


def test_an_old_recipe_of_more_than_400000_terms_opens():
    commit = {"commit": [{"seed": n, "sigma": 0.5, "rank": 1} for n in range(4096)]}
    text = json.dumps(json.loads(sample("commits.json")) | {"stored": [commit] * 100})
    steps = [(n, 0.5, 1) for n in range(4096)]
    assert [entry.steps for entry in read(text).entries] == [steps] * 100


def test_a_base_cannot_outgrow_the_recipes_that_are_read():
    full = Entry(bytes(MAX_COMMIT_TERMS * TERM.itemsize), True)
    count = recipes.MAX_STORED_TERMS // MAX_COMMIT_TERMS
    recipes.check_size(History(START.settings, "float32", "", (full,) * count))
    with pytest.raises(Refusal, match="export the weights"):
        recipes.check_size(History(START.settings, "float32", "", (full,) * count * 2))
    text_bytes = recipes.MAX_STORED_TERMS * TERM.itemsize * 4 / 3
    assert text_bytes + 64 * recipes.MAX_ENTRIES < recipes.MAX_BYTES
