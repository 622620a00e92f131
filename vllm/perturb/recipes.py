"""From a history to a recipe and back. Whatever is written here can be read here."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from pydantic import TypeAdapter, ValidationError

from vllm.config.perturb import MAX_RANK
from vllm.perturb.errors import BadInput, Refusal
from vllm.perturb.history import TERM, Entry, History, encode, version_of
from vllm.perturb.state import (
    MAX_COMMIT_TERMS,
    MAX_SAFE_INTEGER,
    MAX_SIGMA,
    Checkpoint,
    Commit,
    Recipe,
    Settings,
    Stored,
    Term,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_BYTES = 1 << 30
MAX_STORED_TERMS = 1 << 25
MAX_ENTRIES = 1 << 20
"""At both of these limits, a recipe takes under 800 MiB."""
MAX_SPELT_TERMS = 65_536
"""A recipe with more has each list in base64, as a JSON object for each is too slow."""

_MAX_VALUES = 1 << 24
_MAX_PART_BYTES = 16 << 20
_STORED: TypeAdapter[Any] = TypeAdapter(Stored)
_RECIPE = TypeAdapter(Recipe)


def _num_terms(history: History) -> int:
    return sum(len(entry.encoded) for entry in history.entries) // TERM.itemsize


def check_size(history: History) -> None:
    if _num_terms(history) > MAX_STORED_TERMS or len(history.entries) > MAX_ENTRIES:
        raise Refusal(
            f"a base holds up to {MAX_STORED_TERMS} terms in {MAX_ENTRIES} commits; "
            "export the weights, and go on from the export"
        )


def blank(config: "VllmConfig", checkpoint: Checkpoint | None = None) -> Recipe:
    """That of an engine that has just started."""
    assert config.perturb_config is not None
    return Recipe(
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        settings=Settings.model_validate(config.perturb_config),
        checkpoint=checkpoint,
        commits=config.perturb_config.commits,
        stored=[],
        terms=[],
    )


def _stored(entry: Entry, is_spelt: bool) -> list[Term] | str | Commit:
    terms: list[Term] | str
    if is_spelt:
        terms = [
            Term(seed=seed, sigma=abs(sigma), negate=sigma < 0, rank=rank or None)
            for seed, sigma, rank in entry.terms.tolist()
        ]
    else:
        terms = b64encode(entry.encoded).decode()
    return Commit(commit=terms) if entry.is_commit else terms


def _entry(stored: Sequence[Term] | str | Commit, place: int) -> Entry:
    terms = stored.commit if isinstance(stored, Commit) else stored
    if not isinstance(terms, str):
        return Entry(encode(terms), isinstance(stored, Commit))
    try:
        entry = Entry(b64decode(terms, validate=True), isinstance(stored, Commit))
        rows = entry.terms
    except ValueError:
        raise BadInput(f"stored.{place}: this is not the base64 of terms") from None
    is_valid = (np.abs(rows["sigma"]) <= MAX_SIGMA) & (rows["rank"] <= MAX_RANK)
    if len(rows) > MAX_COMMIT_TERMS or not is_valid.all():
        raise BadInput(f"stored.{place}: these terms are out of range")
    return entry


def recipe_of(history: History, start: Recipe) -> Recipe:
    """`start` is the engine's `blank`."""
    is_spelt = _num_terms(history) <= MAX_SPELT_TERMS
    fields = {
        "weight_version": version_of(history.digest),
        "origin": history.origin,
        "stored": [_stored(entry, is_spelt) for entry in history.entries],
        "terms": list(history.terms),
    }
    return start.model_copy(update=fields)


def _looks_rounded(history: History) -> bool:
    """Whether every large seed is how a double prints, and hardly by chance."""
    bits_of_evidence = 0
    for entry in (*history.entries, Entry(encode(history.terms), False)):
        seeds = entry.terms["seed"]
        for seed in set(seeds[seeds > MAX_SAFE_INTEGER].tolist()):
            printed = Decimal(repr(float(seed))).normalize()
            if printed != seed:
                return False
            if len(printed.as_tuple().digits) > 14:  # People type rounder ones.
                bits_of_evidence += seed.bit_length() - 53
    return bits_of_evidence >= 10


def _entries(recipe: Recipe) -> list[Entry]:
    return [_entry(stored, place) for place, stored in enumerate(recipe.stored)]


def ranks_of(recipe: Recipe) -> set[int]:
    """Those of its terms, with 0 for full rank."""
    lists = [*_entries(recipe), _entry(recipe.terms, 0)]
    return {rank for each in lists for rank in np.unique(each.terms["rank"]).tolist()}


def _unverified(recipe: Recipe) -> History:
    start = History(recipe.settings, recipe.commits, recipe.origin)
    return start.with_entries(_entries(recipe)).with_terms(recipe.terms)


def seal(recipe: Recipe) -> None:
    """Give it the version that it comes to."""
    recipe.weight_version = version_of(_unverified(recipe).digest)


def history_of(recipe: Recipe) -> History:
    """It is verified against the recipe's version."""
    history = _unverified(recipe)
    version = version_of(history.digest)
    if recipe.weight_version not in (None, version):
        raise BadInput(
            f"the recipe is of {recipe.weight_version!r:.100}, but its terms and "
            f"settings give {version!r}, so it was changed after it was saved. If you "
            "meant that, take its weight_version out"
        )
    if recipe.weight_version is None and _looks_rounded(history):
        raise BadInput(
            "the recipe's large seeds look rounded, as jq and JavaScript round them. "
            "Use the file as the server gave it. If they are right, add "
            f'"weight_version": "{version}" to it'
        )
    return history


def _path(*keys: str | int) -> str:
    """As the file has it, without the tags by which pydantic tells `Stored` apart."""
    path = ".".join(map(str, keys))
    return re.sub(r"(?<=\d)\.commit(?=\.)|\.list(?=\.\d)", "", path)


def _validated(adapter: TypeAdapter[Any], text: bytes, *place: str | int) -> Any:
    if len(text) > _MAX_PART_BYTES:
        name = _path(*place) or "the recipe, less what is stored,"
        raise BadInput(f"{name} is larger than {_MAX_PART_BYTES >> 20} MiB")
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        problems = [
            f"{_path(*place, *each['loc']):.100}: {each['msg']}"
            for each in error.errors(include_input=False)[:5]
        ]
    raise BadInput("; ".join(problems))


def parse(raw: bytes | bytearray) -> Recipe:
    """It encodes one list at a time, so a long recipe makes few objects at once."""
    if raw.count(b",") > _MAX_VALUES:
        raise BadInput(f"the recipe has more than {_MAX_VALUES} values")
    try:
        text = raw.decode(json.detect_encoding(raw))
        parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the recipe is not a JSON object: {error}") from None
    lists: list[msgspec.Raw] = []
    if "stored" in parts and memoryview(parts["stored"])[:1] == b"[":
        lists = msgspec.json.decode(parts["stored"], type=list[msgspec.Raw])
        parts["stored"] = msgspec.Raw(b"[]")
    recipe = _validated(_RECIPE, msgspec.json.encode(parts))
    for place, part in enumerate(lists):
        stored = _validated(_STORED, bytes(part), "stored", place)
        recipe.stored.append(_stored(_entry(stored, place), is_spelt=False))
    return recipe
