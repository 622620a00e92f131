"""A server's flags as text: read, changed, written again, and compared."""

import json
import re
from argparse import ArgumentTypeError
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from vllm.fork.commands.report import CommandError
from vllm.utils.argparse_utils import human_readable_int

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
}
_NESTED = ("--attention-config", "--compilation-config", "--kernel-config")
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^=]*)?)(?:=(.*))?", re.DOTALL)
# These flags say where and under what name a server runs, and not how it computes.
_INCIDENTAL = re.compile(
    r"(model|model_tag|served_model_name|host|port|api_key|api_server_count"
    r"|worker_extension_cls|enable_(poc|replay)|gonka_poc_.*|additional_config.*)"
)

Flags = dict[str, list[str]]
"""Values by long name. A nested one is named like `--compilation-config.mode`."""


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def parse(words: Iterable[str]) -> Flags:
    """As in vLLM, the last of a repeated flag counts."""
    found: Flags = {}
    values = None
    for word in words:
        if match := _FLAG.fullmatch(word):
            name, keys, value = match.groups()
            name = _SHORT.get(name, name.replace("_", "-"))
            values = found[name + keys] = [] if value is None else [value]
        elif values is None:
            raise CommandError(f"expected a flag of the server, not {word!r}")
        else:
            values.append(word)
    for name in _NESTED:
        if isinstance(inner := _value("".join(found.get(name, ()))), dict):
            del found[name]
            found = {f"{name}.{k}": [json.dumps(v)] for k, v in inner.items()} | found
    return found


def words(flags: Flags) -> list[str]:
    """Nested values go back into one JSON object, which any vLLM release reads."""
    merged: Flags = {}
    nested: dict[str, Any] = {}
    for full_name, values in flags.items():
        name, *keys = full_name.split(".")
        if name in _NESTED and keys:
            inner = nested.setdefault(name, {})
            for key in keys[:-1]:
                inner = inner.setdefault(key, {})
            inner[keys[-1]] = _value("".join(values))
            merged[name] = [json.dumps(nested[name], separators=(",", ":"))]
        else:
            merged[full_name] = values
    return [word for name, values in merged.items() for word in (name, *values)]


def _setting(flag: str, values: list[str], known: Mapping[str, Any]) -> tuple[str, Any]:
    """The name and the value that a server would hold."""
    name = flag.lstrip("-").replace("-", "_")
    if values:
        return name, _value(" ".join(values))
    for opposite in name.removeprefix("no_"), name.replace("disable_", "enable_", 1):
        if name not in known and opposite in known:
            return opposite, False
    return name, True


def _same(a: Any, b: Any) -> bool:
    with suppress(ValueError, ArgumentTypeError):
        a = human_readable_int(str(a))
    return a == b or str(a).lower() == str(b).lower()


def differences(wanted: Flags, launch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Where a server's `/v1/poc/launch` differs from `wanted`, either way round.

    A side that does not state the flag has no key in that flag's entry.
    """
    settings = launch["settings"]
    theirs = dict(_setting(flag, values, settings) for flag, values in wanted.items())
    found = []
    for name in dict.fromkeys([*theirs, *launch["given"]]):
        sides = {"reference": theirs, "server": settings}
        stated = {side: held[name] for side, held in sides.items() if name in held}
        is_same = len(stated) == len(sides) and _same(*stated.values())
        if not (is_same or _INCIDENTAL.fullmatch(name)):
            root, dot, keys = name.partition(".")
            found.append({"flag": f"--{root.replace('_', '-')}{dot}{keys}", **stated})
    return found
