"""Reading a log of chat, and comparing what it says, without a server."""

import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import ROOT
from vllm.fork.commands.report import CommandError
from vllm.poc.cli.audit import chats, doubts, records
from vllm.poc.cli.audit.records import Unreadable
from vllm.poc.cli.audit.texts import Message, agree

SAMPLE = ROOT / "tests/data/chat-log.jsonl"
_VALUES = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.integers() | st.text('a"\\\n]},é😀'),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
_RECORDS = st.lists(st.fixed_dictionaries({"k": _VALUES}), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log"

    def run(content, size=7):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with patch.object(records, "_READ_CHARS", size):
            return list(records.read(path))

    return run


@given(_RECORDS, st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_every_layout_gives_the_records(read, wanted, size, indent, is_ascii):
    def dumps(value):
        return json.dumps(value, indent=indent, ensure_ascii=is_ascii)

    for text in dumps(wanted), "\r\n".join(map(dumps, wanted)):
        for encoding in "utf-8", "utf-8-sig", "utf-16":
            assert read(text.encode(encoding), size) == wanted


@given(_RECORDS, st.data())
def test_a_cut_costs_only_its_record(read, wanted, data):
    lines = [json.dumps(each, ensure_ascii=False).encode() for each in wanted]
    cut = lines[0][: data.draw(st.integers(1, len(lines[0]) - 1))]
    end = Unreadable("the file ends inside it", is_cut_end=True)
    assert read(b"\n".join([*lines, cut])) == [*wanted, end]
    assert read(b"[" + b",".join([*lines, cut])) == [*wanted, end]
    first, *rest = read(b"\n".join([cut, *lines]))
    assert (first.is_cut_end, rest) == (False, wanted)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"k": %s"]"%s}' % (b"[" * 5000, b"]" * 5000), "nests"),
        (b'{"k": %s}' % (b"9" * 5000), "number"),
        ('{"k": "é"}'.encode("cp1252"), "UTF-8"),
    ],
    ids=["deep", "digits", "cp1252"],
)
def test_a_record_that_python_cannot_read_costs_only_itself(read, bad, cause):
    for content in b"{}\n%s\n{}" % bad, b"[{},%s,{}]" % bad:
        before, found, after = read(content)
        assert (before, cause in found.cause, after) == ({}, True, {})


def test_a_whole_last_record_that_is_broken_is_not_taken_for_cut(read):
    _, found = read('{}\n{"k": 1,}\n')
    assert (found.is_cut_end, "not JSON" in found.cause) == (False, True)


def test_a_list_that_is_broken_inside_is_an_error(read):
    with pytest.raises(CommandError, match="line 2: it is not JSON"):
        read('[{},\n{"k" 1},' + " {}," * 20 + "{}]")


@pytest.mark.parametrize("form", ["{}\n", "{},"])
def test_memory_does_not_grow_with_the_file(tmp_path, form):
    line = form.format(json.dumps({"k": "x" * 10_000}))
    (path := tmp_path / "log").write_text("[" * ("," in form) + line * 3000)
    tracemalloc.start()
    count = sum(1 for _ in records.read(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < path.stat().st_size / 4) == (3000, True)


def test_the_sample_log_opens_whole_however_it_is_saved(read):
    def answers(content):
        return [a for each in enumerate(read(content)) for a in chats.answers(*each)]

    found = answers(SAMPLE.read_bytes())
    assert [len(each.token_ids) for each in found] == [32] * 3
    lines = SAMPLE.read_text().splitlines()
    floats = [json.loads(line, parse_int=float) for line in lines]
    resaved = answers(json.dumps(floats, indent=2).encode("utf-16"))
    assert resaved == found
    assert {type(i) for answer in resaved for i in answer.token_ids} == {int}


def message(content="", reasoning="", *calls):
    return Message(reasoning, content, calls)


THOUGHT = "<think>\nSo: 2 < 3.\n</think>\n\nIt is <b>3</b>."
SPLIT = message("It is <b>3</b>.", "So: 2 < 3.")
CALL = 'Wait.<tool_call>{"name": "f", "arguments": {"n": 12}}</tool_call>'
CALLED = message("Wait.", "", ("f", '{"n": 12}'))


@pytest.mark.parametrize(
    ("given", "ours", "text", "is_same"),
    [
        (message("Hi "), message("Hi"), "Hi", True),
        (message("H i"), message("Hi"), "Hi", False),
        (message(""), message("Hi"), "Hi", False),
        (message("Hi<script>"), message("Hi"), "Hi", False),
        # Only one side has a reasoning parser.
        (SPLIT, message(THOUGHT), THOUGHT, True),
        (message(THOUGHT), SPLIT, THOUGHT, True),
        (message(SPLIT.content), message(THOUGHT), THOUGHT, True),
        (message(SPLIT.content, "Other."), SPLIT, THOUGHT, False),
        (message("It is", SPLIT.reasoning), SPLIT, THOUGHT, False),
        (message("Wait.\n", "", ("f", '{"n":"12"}')), CALLED, CALL, True),
        (message("Wait.", "", ("f", '{"n": -12}')), CALLED, CALL, False),
        (message("Wait.", "", ("g", '{"n": 12}')), CALLED, CALL, False),
        (message("Wait."), CALLED, CALL, False),
        (message("", "", *CALLED.calls), CALLED, CALL, False),
        (message("<think>Hm"), message("Hm"), "Hm", True),
        (message("Other.", "", *CALLED.calls), CALLED, CALL, False),
        (CALLED, message(CALL), CALL, True),
        (message("Wait.", "", ("f", '{"n": 13}')), message(CALL), CALL, False),
        (message("", "", ("is", "{}")), message("It is so."), "It is so.", False),
    ],
)
def test_the_text_must_be_that_of_the_ids(given, ours, text, is_same):
    assert agree(given, ours, text, is_complete=True) is is_same


@pytest.mark.parametrize(
    ("content", "is_whole", "breaks"),
    [
        ('{"n": 4, "s": "a\tb"}', True, False),
        ('{"n": 3, "s": null}', True, False),  # A grammar may drop `multipleOf`.
        ('{"n": 4, "s": 5}', True, True),
        ('{"n": 4}', True, True),
        ('{"n": 4, "s": "a', True, True),
        ('{"n": 4, "s": "a', False, False),
        ("", False, False),
        ('{"n": "four", "s', False, True),
        ("Sure, here", False, True),
        ('"A title', False, True),
    ],
)
def test_only_what_every_grammar_forbids_is_a_breach(content, is_whole, breaks):
    text = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    properties = {"n": {"type": "integer", "multipleOf": 2}, "s": text}
    schema = {"type": "object", "properties": properties, "required": ["n", "s"]}
    request = {"response_format": {"json_schema": {"schema": schema}}}
    assert bool(doubts.breach(request, message(content), is_whole)) is breaks
