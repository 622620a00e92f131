import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.poc.cli.conftest import HEADER, encoded, unit_vectors
from tests.support.data import gpu_recording, gpu_recording_path
from vllm.fork.commands.report import CommandError
from vllm.poc import artifacts
from vllm.poc.cli import writing
from vllm.poc.cli.reading import read
from vllm.poc.cli.recording import Challenge

ARTIFACTS = encoded(unit_vectors(4))
ANSWERS = {a["nonce"]: a["vector_b64"] for a in ARTIFACTS}
IDENTITY = {"block_hash": "block", "public_key": "key"}
ENCODING = {"encoding": artifacts.encoding(12)}
FILE = HEADER | {"artifacts": ARTIFACTS}


def callback(found, **fields):
    return IDENTITY | ENCODING | {"node_id": 0, "artifacts": found} | fields


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


LAYOUTS = {
    "file": json.dumps(FILE, indent=2),
    "extra keys": json.dumps(
        FILE | {"host": "Zürich", "artifacts": [a | {"ms": 3} for a in ARTIFACTS]},
        ensure_ascii=False,
    ),
    "nulls": json.dumps(FILE | {"model": None, "encoding": {"endian": None}}),
    "numbers spelled otherwise": json.dumps(
        FILE
        | {"seq_len": "24", "k_dim": 12.0}
        | {"artifacts": [a | {"nonce": str(a["nonce"])} for a in ARTIFACTS[:3]]}
    )
    + json.dumps(ARTIFACTS[3] | {"nonce": 3.0}),
    "params": json.dumps(callback(ARTIFACTS, params={"seq_len": 24, "max_tokens": 0})),
    "reply": json.dumps({"status": "completed", "artifacts": ARTIFACTS} | ENCODING),
    "callback": json.dumps(callback(ARTIFACTS)),
    "callbacks, with a retry and a vote": lines(
        callback(ARTIFACTS[:3]), IDENTITY | {"n_total": 1}, callback(ARTIFACTS[1:])
    ),
    "a list of callbacks": json.dumps([callback([a]) for a in ARTIFACTS], indent=1),
    "callbacks run together": "".join(json.dumps(callback([a])) for a in ARTIFACTS),
    "a list of artifacts": json.dumps(ARTIFACTS),
    "lines of artifacts": lines(*ARTIFACTS) + "\n\n",
}


@pytest.fixture
def read_text(tmp_path):
    def run(text, codec="utf-8", **flags):
        path = tmp_path / "file"
        path.write_bytes(text if isinstance(text, bytes) else text.encode(codec))
        return read(path, Challenge(**flags))

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_alike_however_it_was_saved(read_text, layout):
    for codec in "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be":
        for newline in "\n", "\r\n":
            text = LAYOUTS[layout].replace("\n", newline)
            recording = read_text(text, codec, **IDENTITY, seq_len=24, model="m")
            assert recording.answers == ANSWERS
            assert recording.challenge == Challenge("m", **HEADER)


# As `mine` wrote it before files named their scheme.
FIRST_DECODE_FILE = """{
  "model": "m", "seq_len": 8, "k_dim": 12, "block_hash": "block", "block_height": 0,
  "public_key": "key", "node_id": 0, "node_count": 1, "dist_threshold": 0.02,
  "additional_args": [], "source": "vllm poc mine, on vLLM 0.35.0+poc.1.cpu",
  "generated_at": "2026-12-01T10:00:00+00:00",
  "encoding": {"dtype": "f16", "k_dim": 12, "endian": "le"},
  "max_tokens": 3, "decode": true,
  "artifacts": [{"nonce": 0, "k_points": "09af"}]
}"""


@pytest.mark.parametrize("mark", ['"decode": true', '"scheme": "decode"'])
def test_decode_files_open_however_they_mark_their_scheme(read_text, mark):
    recording = read_text(FIRST_DECODE_FILE.replace('"decode": true', mark))
    assert recording.challenge == Challenge("m", **IDENTITY, seq_len=8, max_tokens=3)
    assert recording.answers == {0: "09af"}


def test_a_references_remarks_are_read_and_malformed_ones_noted(read_text, capsys):
    remarks = {"dist_threshold": "0.4", "additional_args": ["-tp", 2]}
    remarks["stat_test"] = {"p_mismatch": 0.1, "dist_threshold": 0.3}
    recording = read_text(json.dumps(FILE | remarks))
    assert recording.dist_threshold == 0.3
    assert recording.additional_args == ("-tp", "2")
    recording = read_text(json.dumps(FILE | {"stat_test": {"dist_threshold": -1}}))
    assert (recording.answers, recording.dist_threshold) == (ANSWERS, None)
    assert "ignored stat_test" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "count", "shape"),
    [
        ("qwen235b-fp8-4xh100.json", 1000, (1024, 12, None)),
        ("qwen3-0.6b-rtx5060ti.json", 32, (1024, 12, None)),
        ("minimax-decode-2xh200.json", 40, (None, None, 256)),
    ],
)
def test_recordings_from_gpus_are_read(name, count, shape):
    block_hash = gpu_recording(name)["block_hash"]
    recording = read(gpu_recording_path(name), Challenge())
    found = recording.challenge
    assert (len(recording.answers), found.block_hash) == (count, block_hash)
    assert (found.seq_len, found.k_dim, found.max_tokens) == shape


def test_points_read_alike_as_lists_and_as_digits(read_text):
    found = [
        {"nonce": 0, "vector_b64": "", "k_points_steps": [0, 10, 15]},
        {"nonce": 1, "k_points": "0Af"},
        {"nonce": 2, "k_points_steps": [0, 16, True]},
    ]
    recording = read_text(json.dumps(callback(found)))
    assert recording.answers == {0: "0af", 1: "0af", 2: "0??"}
    assert recording.challenge.max_tokens == 2


@pytest.mark.parametrize("k_dim", [1, 2, 3, 16, 64])
def test_an_unstated_k_dim_is_that_of_the_vectors(read_text, k_dim):
    text = json.dumps(encoded(unit_vectors(3, k_dim=k_dim)))
    assert read_text(text).challenge.k_dim == k_dim


def test_a_flag_picks_one_round_from_a_log(read_text, capsys):
    text = lines(callback(ARTIFACTS[:1], block_hash="old"), callback(ARTIFACTS[2:]))
    with pytest.raises(CommandError, match=r"mixes block_hash 'old' .* --block-hash"):
        read_text(text)
    assert list(read_text(text, block_hash="block").answers) == [2, 3]
    assert "skipped 1 records" in capsys.readouterr().err
    with pytest.raises(CommandError, match="but --public-key says 'other'"):
        read_text(json.dumps(FILE), public_key="other")


def test_the_first_artifact_of_a_nonce_counts(read_text, capsys):
    again = encoded(unit_vectors(1, seed=5))
    assert read_text(lines(callback(ARTIFACTS), callback(again))).answers == ANSWERS
    assert "1 repeats of a nonce differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no artifacts"),
        ('{"status": "queued"}', "holds no artifacts"),
        (lines(FILE, FILE)[:-20], "not JSON or JSON Lines: .* line 2"),
        ("[" * 100_000, "not JSON"),
        (b"\x1f\x8b\x08\xff", "not Unicode"),
        (FILE | {"artifacts": {"0": "AA"}}, "not a list"),
        (FILE | {"artifacts": [{"nonce": 1.5}]}, "32-bit integer.*1.5"),
        (FILE | {"artifacts": [{"nonce": 2**31}]}, "32-bit integer"),
        (FILE | {"artifacts": [{"nonce": 0, "vector": "AA"}]}, "no artifact has"),
        (FILE | {"seq_len": "long"}, "seq_len is 'long'"),
        (FILE | {"k_dim": 16}, "k_dim is given as 16, but the artifacts have 12"),
        (FILE | {"encoding": {"dtype": "f32"}}, "f32"),
        (lines(FILE, {"nonce": 9, "k_points": "ab"}), "mixes the schemes"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_named_with_its_cause(read_text, content, cause):
    with pytest.raises(CommandError, match=f"file.*{cause}"):
        read_text(json.dumps(content) if isinstance(content, dict) else content)


KEYS = st.sampled_from(
    [*HEADER, "artifacts", "nonce", "vector_b64", "k_points", "params", "encoding"]
)
JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.text("Aa0=é", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(header=st.dictionaries(KEYS, JSON, max_size=2), extra=JSON, key=KEYS)
def test_any_json_is_read_or_refused(tmp_path_factory, header, extra, key):
    path = tmp_path_factory.getbasetemp() / "any.json"
    found = [*ARTIFACTS, {"nonce": 9, key: extra}]
    path.write_text(json.dumps({"artifacts": found} | header))
    try:
        recording = read(path, Challenge())
    except CommandError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert all(isinstance(answer, str) for answer in recording.answers.values())


@settings(max_examples=20)
@given(
    text=st.text('a"\\\n\0é😀'), nonces=st.sets(st.integers(0, 2**31 - 1), min_size=1)
)
def test_what_is_written_is_read_back(tmp_path_factory, text, nonces):
    path = tmp_path_factory.getbasetemp() / "written.json"
    answers = {nonce: f"{nonce:08x}" for nonce in nonces}
    writing.write(path, {"public_key": text}, answers, decode=True)
    recording = read(path, Challenge())
    assert (recording.challenge.public_key, recording.answers) == (text, answers)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(CommandError, match=r"cannot write .* No space left"):
        writing.write(path, HEADER, ANSWERS, decode=False)
    assert [(p, p.read_text()) for p in tmp_path.iterdir()] == [(path, "old")]
