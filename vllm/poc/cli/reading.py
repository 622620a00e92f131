"""Read artifacts in the forms that operators save them.

A file is a run of JSON values: records that hold `artifacts`, bare artifacts, or lists
of either. That covers the network's files, replies, callbacks and JSON Lines.
"""

import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from vllm.fork.commands.files import json_values
from vllm.fork.commands.report import CommandError, tell
from vllm.poc.cli.recording import (
    Answers,
    Challenge,
    Dtype,
    Recording,
    answer_of,
    flag,
    has_points,
)

_Distance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _SuggestedTest(TypedDict, total=False):
    dist_threshold: _Distance


_NONCES = range(-(2**31), 2**31)
_HEADER = TypeAdapter(Challenge)
_INTEGER = TypeAdapter(int)
_REMARKS: dict[str, TypeAdapter] = {
    "dist_threshold": TypeAdapter(_Distance),
    "dtype": TypeAdapter(Dtype),
    "stated_model": TypeAdapter(str | None),
    "stat_test": TypeAdapter(_SuggestedTest),
    "additional_args": TypeAdapter(
        tuple[str, ...], config=ConfigDict(coerce_numbers_to_str=True)
    ),
}

Record = dict[str, Any]


def _records(path: Path) -> Iterator[Record]:
    num_records = num_others = 0
    for value in json_values(path):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and item.get("artifacts") is not None:
                yield item
            elif isinstance(item, dict) and "nonce" in item:
                yield item | {"artifacts": [item]}
            else:
                num_others += 1
                continue
            num_records += 1
    if num_records and num_others:
        tell("note", f"{path}: skipped {num_others} records without artifacts")


def _present(part: Any) -> Record:
    """As in the API, null means absent."""
    items = part.items() if isinstance(part, dict) else ()
    return {key: value for key, value in items if value is not None}


def _header(path: Path, record: Record) -> dict[str, Any]:
    params, encoding = _present(record.get("params")), _present(record.get("encoding"))
    form = encoding.get("dtype", "f16"), encoding.get("endian", "le")
    if form != ("f16", "le"):
        raise CommandError(
            f"{path}: the encoding is {reprlib.repr(form)}, and only ('f16', 'le') is "
            "in the protocol"
        )
    try:
        merged = {"k_dim": encoding.get("k_dim")} | params | _present(record)
        return _HEADER.validate_python(merged).stated()
    except ValidationError as error:
        found = error.errors()[0]
        raise CommandError(
            f"{path}: {found['loc'][0]} is {reprlib.repr(found['input'])}: "
            f"{found['msg']}"
        ) from None


def _artifacts(path: Path, record: Record) -> list[Record]:
    found = record["artifacts"]
    if not isinstance(found, list):
        raise CommandError(f"{path}: artifacts is {reprlib.repr(found)}, not a list")
    for artifact in found:
        nonce = artifact.get("nonce") if isinstance(artifact, dict) else None
        if isinstance(nonce, str | float):  # Some tools write 7 as "7" or 7.0.
            with suppress(ValidationError):
                nonce = artifact["nonce"] = _INTEGER.validate_python(nonce)
        if type(nonce) is not int or nonce not in _NONCES:
            raise CommandError(
                f"{path}: an artifact's nonce must be a 32-bit integer, unlike in "
                f"{reprlib.repr(artifact)}"
            )
    return found


def _gather(path: Path, given: Challenge) -> tuple[Record, list[Record], Record]:
    """The header, artifacts and remarks of the records that agree with the flags."""
    wanted = given.stated()
    header, found = dict(wanted), []
    remarks: Record = {}
    num_skipped, conflict = 0, ""
    for record in _records(path):
        own = _header(path, record)
        stated_model = own.get("model")
        # `--model` overrides the file's name for it, as names differ between servers.
        if given.model is not None:
            own.pop("model", None)
        if names := [k for k in wanted if own.get(k, wanted[k]) != wanted[k]]:
            name = names[0]
            conflict = f"{name} {own[name]!r}, but {flag(name)} says {wanted[name]!r}"
            num_skipped += 1
            continue
        for name, value in own.items():
            if header.setdefault(name, value) != value:
                raise CommandError(
                    f"{path} mixes {name} {header[name]!r} and {value!r}; choose one "
                    f"with {flag(name)}"
                )
        found += _artifacts(path, record)
        remarks |= {k: record[k] for k in _REMARKS if record.get(k) is not None}
        remarks["stated_model"] = stated_model or remarks.get("stated_model")
    if not found:
        cause = f"has {conflict}" if conflict else "holds no artifacts"
        raise CommandError(f"{path} {cause}")
    if num_skipped:
        tell("note", f"{path}: skipped {num_skipped} records, such as for {conflict}")
    return header, found, remarks


def _with_shape(
    path: Path, stated: Challenge, answers: Answers, decode: bool
) -> Challenge:
    """Take the shape from the answers, unless it is stated."""
    if decode:
        name, shape = "max_tokens", stated.max_tokens
        shapes = Counter(len(chain) - 1 for chain in answers.values() if chain)
        # The decode scheme uses neither of these.
        stated = replace(stated, k_dim=None, poc_stronger_rng=None)
    else:
        name, shape = "k_dim", stated.k_dim
        # Base64 has 6 bits to a character, and a value has 16.
        shapes = Counter(len(text.rstrip("=")) * 6 // 16 for text in answers.values())
        del shapes[0]
        stated = replace(stated, max_tokens=None)
    if not shapes:
        raise CommandError(
            f"{path}: no artifact has a vector_b64, k_points or k_points_steps"
        )
    [(usual, _)] = shapes.most_common(1)
    if shape is not None and shape not in shapes:
        raise CommandError(
            f"{path}: {name} is given as {shape}, but the artifacts have {usual}"
        )
    header: Record = {name: usual} | stated.stated()
    return Challenge(**header)


def _checked(path: Path, remarks: Record) -> Record:
    """Check the optional fields. No artifact needs one, so a bad one is left out."""
    found = {}
    for name, value in remarks.items():
        try:
            value = _present(value) if isinstance(value, dict) else value
            found[name] = _REMARKS[name].validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            tell("note", f"{path}: ignored {name} {reprlib.repr(value)}: {cause}")
    test = found.pop("stat_test", {})
    return found | test


def read(path: Path, given: Challenge) -> Recording:
    """`given` supplies what the file leaves out, and picks among its records."""
    header, found, remarks = _gather(path, given)
    num_chains = sum(map(has_points, found))
    decode = num_chains > 0
    if decode and (
        num_vectors := sum(
            bool(a.get("vector_b64")) and not has_points(a) for a in found
        )
    ):
        raise CommandError(
            f"{path} mixes the schemes: {num_vectors} prefill vectors and "
            f"{num_chains} decode chains"
        )
    answers: Answers = {}
    num_changed = 0
    for artifact in found:
        answer = answer_of(artifact, decode)
        num_changed += answers.setdefault(artifact["nonce"], answer) != answer
    if num_changed:
        tell(
            "note",
            f"{path}: {num_changed} repeats of a nonce differ from the first, which "
            "counts, as on the network",
        )
    return Recording(
        str(path),
        _with_shape(path, Challenge(**header), answers, decode),
        answers,
        **_checked(path, remarks),
    )


def read_whole(path: Path, given: Challenge) -> Recording:
    """A recording with all that a server needs to compute its nonces again."""
    recording = read(path, given)
    stated = recording.challenge.stated()
    if missing := [
        k for k in ("block_hash", "public_key", "seq_len") if k not in stated
    ]:
        raise CommandError(
            f"{path} does not state {', '.join(missing)}; give "
            f"{', '.join(map(flag, missing))}"
        )
    return recording
