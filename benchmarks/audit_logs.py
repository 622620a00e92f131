"""What `vllm poc audit` finds in lazy cheats' logs: `python -m benchmarks.audit_logs`.

An executor in bfloat16 writes a log for each case, and the command checks it against a
validator in float32. It prints a table for docs/detection.md. Its default folder is
complete, so only another `--folder` starts servers.
"""

import argparse
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import answers
from benchmarks.answers import Json
from benchmarks.audit import HONEST, on_demand
from benchmarks.detection import poc
from tests.support.data import ROOT

_LENGTH = 64
_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "mood": {"enum": ["happy", "sad"]}},
    "required": ["title", "mood"],
}
_ESSAY = "Write a long essay about {}."
_SENTENCE = "Describe {} in one short sentence."
_STORY = "Give a title and a mood for a story about {}."
_AS_JSON = {"structured_outputs": {"json": _SCHEMA}}
_FOUR = {"max_tokens": 4}
# A replay of no tokens gives an EOS, with the true logprobs of its position.
_NOTHING: Json = {"enforced_tokens": {"tokens": []}}
_VERDICTS = {True: "fraud", False: "honest", None: "none"}


def _stopped(_: int, reply: Json) -> None:
    reply["choices"][0] |= {"finish_reason": "stop", "stop_reason": None}


def _other_text(_: int, reply: Json) -> None:
    reply["choices"][0]["message"]["content"] = "That is hard to say."


def _full_usage(_: int, reply: Json) -> None:
    reply["usage"]["completion_tokens"] = _LENGTH


def _few_ids(index: int, reply: Json) -> None:
    if index % 10:
        del reply["choices"][0]["token_ids"]


@dataclass(frozen=True)
class Case:
    title: str
    prompt: str = _ESSAY
    asked: Json = field(default_factory=dict)
    run: Json = field(default_factory=dict)
    """Where the request that the executor runs differs from the one in the log."""
    edit: Callable[[int, Json], None] = lambda *_: None
    asked_every: int = 1
    """Only one request in so many gets the fields of `asked`."""
    has_sorted_keys: bool = False


CASES = [
    Case("honest essays"),
    Case("honest sentences", _SENTENCE),
    Case("honest JSON", _STORY, _AS_JSON),
    Case(
        "honest, half of them JSON, and sorted keys",
        _STORY,
        _AS_JSON,
        asked_every=2,
        has_sorted_keys=True,
    ),
    Case("cut to 4 tokens", run=_FOUR, edit=_stopped),
    Case("cut to 4 tokens, under a schema", _STORY, _AS_JSON, _FOUR, _stopped),
    Case(
        "cut after the first sentence",
        asked={"max_tokens": 300},
        run={"stop": [".", "!", "?"], "include_stop_str_in_output": True},
        edit=_stopped,
    ),
    Case("empty", run=_NOTHING, edit=_stopped),
    Case("empty, under `min_tokens`", _ESSAY, {"min_tokens": 9}, _NOTHING, _stopped),
    Case("the text replaced", edit=_other_text),
    Case("4 tokens, with the full `usage`", run=_FOUR, edit=_full_usage),
    Case(
        "the schema ignored, and sorted keys",
        _STORY,
        _AS_JSON,
        {"structured_outputs": None},
        has_sorted_keys=True,
    ),
    Case("ids in only every tenth answer", edit=_few_ids),
]


def _write_log(ask: Callable[[list], list], case: Case, count: int, log: Path) -> None:
    asked = [
        answers.request(case.prompt.format(subject), _LENGTH)
        | {"min_tokens": 0}
        | ({} if index % case.asked_every else case.asked)
        for index, subject in enumerate(answers.SUBJECTS[:count])
    ]
    lines = []
    for index, reply in enumerate(ask([each | case.run for each in asked])):
        case.edit(index, reply)
        record = {"request": asked[index], "response": reply}
        lines.append(json.dumps(record, sort_keys=case.has_sorted_keys) + "\n")
    log.write_text("".join(lines))


def _write_logs(logs: list[Path], count: int) -> None:
    replies: dict[str, Json] = {}  # Several cases edit the same answers.
    with on_demand(HONEST, "bfloat16") as executor:

        def ask(bodies: list[Json]) -> list[Json]:
            new = [body for body in bodies if repr(body) not in replies]
            given = answers.ask(executor(), new)
            replies.update(zip(map(repr, new), given, strict=True))
            return [deepcopy(replies[repr(body)]) for body in bodies]

        for case, log in zip(CASES, logs, strict=True):
            if not log.exists():
                _write_log(ask, case, count, log)


def _findings(title: str, report: Json) -> Json:
    names = "n_answers", "n_failed", "n_skipped", "n_scored", "n_invalid"
    gaps = (each.get("end_gap") for each in report["answers"])
    return {
        "title": title,
        **{name: report[name] for name in (*names, "fraud_detected")},
        "end_gaps": sorted(round(gap, 2) for gap in gaps if gap is not None),
    }


def _run(results: Path, count: int) -> None:
    """Adds what the folder lacks."""
    results.parent.mkdir(parents=True, exist_ok=True)
    logs = [results.with_name(f"log.{index}.jsonl") for index in range(len(CASES))]
    _write_logs(logs, count)
    with on_demand(HONEST, "float32") as validator:
        for index in range(len(_load(results)), len(CASES)):
            # GLM's rules are the network's strictest.
            flags = "--url", validator().url, "--network=glm"
            found = _findings(CASES[index].title, poc("audit", logs[index], *flags))
            with results.open("a") as file:
                print(json.dumps(found), file=file)


def _load(results: Path) -> list[Json]:
    lines = results.read_text().splitlines() if results.exists() else []
    return list(map(json.loads, lines))


def _row(found: Json) -> str:
    cells = [
        found["title"],
        "{n_failed} of {n_answers}".format_map(found),
        found["n_skipped"],
        _VERDICTS[found["fraud_detected"]],
        "{n_invalid} of {n_scored}".format_map(found),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "benchmarks/recordings")
    parser.add_argument("--count", type=int, default=32, help="the answers in a log")
    args = parser.parse_args()
    if args.count > len(answers.SUBJECTS):
        parser.error(f"there are only {len(answers.SUBJECTS)} subjects")
    if len(_load(results := args.folder / "audit-logs.jsonl")) < len(CASES):
        _run(results, args.count)
    print("| Log | Failed the audit | Skipped | Verdict | Voted invalid |")
    print("|---" * 5 + "|")
    print(*map(_row, _load(results)), sep="\n")


if __name__ == "__main__":
    main()
