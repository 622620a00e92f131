"""The journal and its snapshots, under a real model. A new `Loaded` is a restart."""

import shutil
from collections import namedtuple
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.perturb.loaded import Loaded, differing, state
from tests.support.processes import files_limited_to
from vllm.perturb import journal, recipes, switcher
from vllm.perturb.errors import Failure, JournalError, Refusal
from vllm.perturb.state import Term
from vllm.perturb.weights import snapshots

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def start(tiny_model, tmp_path):
    def started(dtype="bfloat16", **settings):
        settings = {"journal": str(tmp_path), "include": ["*.0.*"]} | settings
        return Loaded(tiny_model("qwen3"), dtype, **settings)

    return started


def train(loaded, seeds, size=1):
    """Returns each generation's version."""
    lists = ([Term(seed=seed, sigma=1e-4, rank=1)] * size for seed in seeds)
    return [loaded.switcher.commit(terms)["weight_version"] for terms in lists]


def runs(loaded):
    return [run["base_version"] for run in loaded.switcher.runs()["runs"]]


def resume(loaded, version):
    """Returns how many commits were made again."""
    loaded.engine.calls.clear()
    assert loaded.switcher.resume(version)["weight_version"] == version
    return sum(len(call[1]) for call in loaded.engine.calls if call[0] == "commit")


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [("bfloat16", "float32"), ("bfloat16", "stochastic"), ("float32", "float32")],
)
def test_a_run_goes_on_after_a_crash_as_if_there_were_none(start, dtype, kind):
    first = start(dtype, commits=kind, snapshot_seconds=0)
    checkpoint = first.bits()
    train(first, range(3))
    first.fold([[(9, 1e-3)]], "store_base")
    [version] = train(first, [3])

    second = start(dtype, commits=kind)
    with patch.object(switcher.logger, "warning") as warning:
        assert second.switcher.version()["weight_version"] == "default"
    text, *values = warning.call_args.args
    assert f'{{"base_version": "{version}"}}' in text % tuple(values)
    assert not differing(checkpoint, state(second.model))
    assert resume(second, version) == 0
    assert train(second, [4, 5]) == train(first, [4, 5])
    assert not differing(state(first.model), state(second.model))
    assert second.switcher.recipe() == first.switcher.recipe()
    resume(second, "default")
    assert not differing(checkpoint, state(second.model))


def test_a_resume_makes_only_the_commits_after_a_whole_snapshot(start, tmp_path):
    early = train(start(snapshot_seconds=0), range(4))
    assert len([*tmp_path.glob("snapshots/*")]) == 2
    trained = start()
    resume(trained, early[-1])
    *_, version = train(trained, [4, 5])
    for damaged, count in [([], 2), (early[3:], 3), (early[2:3], 6)]:
        for name in damaged:
            [path] = tmp_path.glob(f"snapshots/*{name.removeprefix('perturb')}/*")
            path.write_bytes(b"?" * 8 + path.read_bytes()[8:])
        loaded = start()
        assert resume(loaded, version) == count
        assert not differing(state(trained.model), state(loaded.model))


def test_servers_share_a_journal_and_going_back_loses_nothing(start):
    one, two = start(), start()
    shared, ours = train(one, [0, 1])
    assert train(two, [0]) == [shared]
    [theirs] = train(two, [2])
    assert runs(one) == [theirs, ours]
    resume(one, shared)
    assert runs(one) == [shared, theirs, ours]
    resume(one, theirs)
    assert not differing(state(one.model), state(two.model))
    other = start("float32")
    assert runs(other) == []
    with pytest.raises(Refusal, match="has no base"):
        other.switcher.resume(ours)


def test_a_full_disk_refuses_a_commit_and_changes_nothing(start, tmp_path):
    loaded = start(snapshot_seconds=0)
    with files_limited_to(4096):  # No snapshot fits, which must not matter.
        versions = train(loaded, [0])
        before = loaded.bits(), {*tmp_path.rglob("*")}
        with pytest.raises(JournalError, match=r"File too large.*--perturb-journal"):
            train(loaded, [1], size=1000)
    assert not differing(before[0], state(loaded.model))
    assert {*tmp_path.rglob("*")} == before[1]
    assert not [*tmp_path.glob("snapshots/*")]
    assert [loaded.engine.version] == runs(loaded) == versions


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("weights.loader._refresh_derived", RuntimeError("out of memory")),
        ("journal.os.utime", OSError("the disk has failed")),
    ],
)
def test_a_commit_that_fails_leaves_no_record(start, step, error):
    loaded = start()
    versions, before = train(loaded, [0]), loaded.bits()
    with (
        patch(f"vllm.perturb.{step}", side_effect=[error, None]),
        pytest.raises(Failure, match="previous weights are being served"),
    ):
        train(loaded, [1])
    assert runs(loaded) == versions
    assert not differing(before, state(loaded.model))


def test_a_torn_record_is_named_and_a_recipe_mends_it(start, tmp_path):
    loaded = start()
    versions = train(loaded, range(3))
    [path] = tmp_path.glob("*/3-*.record")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(JournalError, match=f"damaged.* up to {versions[1]}"):
        start().switcher.resume(versions[2])
    start().switcher.restore(loaded.switcher.recipe())
    assert resume(start(), versions[2]) == 3
    next(tmp_path.glob("*/2-*.record")).unlink()
    with pytest.raises(JournalError, match=r"commit 2 of .* is missing"):
        start().switcher.resume(versions[2])


def test_a_journal_that_was_deleted_is_written_again(start, tmp_path):
    loaded = start()
    train(loaded, range(20))
    shutil.rmtree(tmp_path)
    [version] = train(loaded, [20])
    assert runs(loaded) == [version]
    assert resume(start(), version) == 21


def test_the_oldest_runs_go_first_and_never_the_newest(start, monkeypatch):
    loaded = start()
    trunk, old, _ = train(loaded, range(3))
    resume(loaded, trunk)
    *_, new = train(loaded, [7, 8])
    monkeypatch.setattr(journal, "MAX_BYTES", 4 * 4096)
    assert runs(start()) == [new, old]
    monkeypatch.setattr(journal, "MAX_BYTES", 0)
    loaded = start()
    assert runs(loaded) == [new]
    assert resume(loaded, new) == 3


def test_snapshots_are_bounded_in_number_and_by_the_disk(start, tmp_path, monkeypatch):
    def sizes():
        return [path.stat().st_size for path in tmp_path.glob("snapshots/*/*")]

    def count_after_new_runs(seeds):
        for seed in seeds:
            resume(loaded, "default")
            train(loaded, [seed])
        return len(sizes())

    loaded = start(snapshot_seconds=0)
    assert count_after_new_runs(range(10)) == snapshots.MAX_SNAPSHOTS
    disk, usage = 7 * sizes()[0], namedtuple("Usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(disk - sum(sizes())))
    assert count_after_new_runs([10]) == 3


def test_the_records_of_this_release_open():
    text = Path(__file__).with_name("recipe-spelt.json").read_bytes()
    recipe = recipes.parse(text)
    wanted = recipes.history_of(recipe).with_terms(())
    saved = journal.Journal(Path(__file__).with_name("journal"), recipe)
    assert saved.read(f"perturb-{wanted.digest}", replace(wanted, entries=())) == wanted


def test_it_is_kept_with_the_users_state_unless_it_is_off(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.delenv("XDG_STATE_HOME")
    assert journal.root_of("") == Path("/home/user/.local/state/vllm/perturb")
    assert journal.root_of("off") is None
