"""Find the unknown key of a request that must not be ignored.

The protocol ignores unknown keys outside `params`. But one that was meant as a field
would lose a round's work, as `callback_url` for `url` does, or change a verdict.
"""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

# Each key is compared with every field, so a hostile body's keys are not all looked at.
_MAX_KEYS, _MAX_LENGTH = 64, 64
_CALLBACK_WORDS = ("url", "callback", "webhook")
_RESULTS = {"vector_b64", "k_points_steps"}


def _unknown(data: Any, fields: Collection[str]) -> list[str]:
    keys = data if isinstance(data, dict) else ()
    return [
        k[:_MAX_LENGTH] for k in islice((k for k in keys if k not in fields), _MAX_KEYS)
    ]


def _meant(
    key: str, data: dict[str, Any], fields: Collection[str], inner: Mapping[str, str]
) -> str | None:
    absent = [name for name in fields if data.get(name) is None]
    if key in inner:
        return inner[key]
    if "url" in absent and any(word in key.lower() for word in _CALLBACK_WORDS):
        return "url"
    return next(iter(get_close_matches(key.lower(), absent, 1, cutoff=0.8)), None)


def find(
    data: dict[str, Any], fields: Collection[str], parts: Mapping[str, Collection[str]]
) -> Iterator[str]:
    """A sentence on each such key. `parts` has the fields of each nested object."""
    inner = {key: f"{part}.{key}" for part, keys in parts.items() for key in keys}
    for key in _unknown(data, fields):
        if meant := _meant(key, data, fields, inner):
            yield f"{key!r} is no field of this request; did you mean {meant}?"
    if "stat_test" not in parts:
        return
    for key in _unknown(data.get("stat_test"), parts["stat_test"]):
        yield f"stat_test has no field {key!r}, only {', '.join(parts['stat_test'])}"
    validation = data.get("validation")
    artifacts = validation.get("artifacts") if isinstance(validation, dict) else None
    for artifact in artifacts if isinstance(artifacts, list) else ():
        if isinstance(artifact, dict) and _RESULTS.isdisjoint(artifact):
            for key in _unknown(artifact, ["nonce"]):
                yield f"an artifact has {key!r} and no vector_b64 or k_points_steps"
