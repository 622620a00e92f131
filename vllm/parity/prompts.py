"""The built-in prompts, and the reader of a user's own file of prompts."""

import json
import re
from pathlib import Path
from typing import Any

from vllm.fork.commands.files import read_text
from vllm.fork.commands.report import CommandError

Prompt = str | list[int]

MAX_BYTES = 64 << 20
MAX_PROMPTS = 100_000

BUILT_IN: tuple[Prompt, ...] = (
    "A",
    "The lighthouse keeper opened the logbook and wrote:",
    "Question: A train covers 210 km in 3 hours. How far does it go in 5?\nAnswer:",
    "def merge_sorted(left: list[int], right: list[int]) -> list[int]:\n",
    '{"city": "Lisbon", "population":',
    "Translate into French: The library closes early on Sundays.",
    "春天来了。Пришла весна. 🌱 In English:",
    # Long enough to fill several KV blocks.
    "".join(f"Row {n}: {n * n}.\n" for n in range(1, 25)) + "Row 25:",
)


def _text(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if "\0" in text:
        raise CommandError(f"{path} is not a text file")
    return text


def _json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise CommandError(
            f"{where}{line}: not JSON: {error.msg} (column {error.colno})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{where}: not JSON: {error}") from None


def _prompt(value: Any, where: str) -> Prompt:
    prompt = value.get("prompt") if isinstance(value, dict) else value
    is_ids = isinstance(prompt, list) and all(type(t) is int and t >= 0 for t in prompt)
    if not prompt or not (is_ids or isinstance(prompt, str)):
        raise CommandError(
            f'{where}: expected a string or a list of token ids, alone or as "prompt" '
            "in an object, and not empty"
        )
    return prompt


def read(path: Path) -> list[Prompt]:
    """A `.json` list, a `.jsonl` value per line, or else a plain prompt per line."""
    text, suffix = _text(path), path.suffix.lower()
    # Not `splitlines`, which also breaks at characters that a prompt may hold.
    lines = {
        f"{path}, line {number}": line
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
        if line.strip()
    }
    if suffix == ".json":
        if not isinstance(items := _json(text, str(path)), list):
            raise CommandError(f"{path} must hold a list of prompts")
        values = {f"{path}, item {n}": item for n, item in enumerate(items, 1)}
    elif suffix in (".jsonl", ".ndjson"):
        values = {where: _json(line, where) for where, line in lines.items()}
    else:
        values = lines
    if not 1 <= len(values) <= MAX_PROMPTS:
        raise CommandError(f"{path} has {len(values)} prompts, not 1 to {MAX_PROMPTS}")
    return [_prompt(value, where) for where, value in values.items()]
