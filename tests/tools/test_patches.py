"""The patch workflow, on a small stand-in for upstream."""

import pytest

from tools import patches, series
from tools.common import BuildError
from tools.series import git

HEADER = "Change a line\n\nWhy: #1 reason.\nProcess: all.\nRemove when: never.\n"
LINES = [f"line {number}\n" for number in range(20)]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "patches"
    path.mkdir()
    (path / "series").touch()
    return path


def upstream_tree(path, lines=LINES):
    path.mkdir()
    (path / "file.py").write_text("".join(lines))
    return path


def commit_change(tree, old, name):
    file = tree / "file.py"
    file.write_text(file.read_text().replace(f"line {old}\n", "é changed \n\n"))
    git(tree, "commit", "-qa", "--cleanup=verbatim", "-m", f"{HEADER}\nPatch: {name}\n")


@pytest.fixture
def exported(tmp_path, folder):
    tree = upstream_tree(tmp_path / "first")
    patches.commit_series(tree, folder)
    commit_change(tree, 3, "cpu-z.patch")
    commit_change(tree, 15, "poc-a.patch")
    patches.export(tree, folder)
    return tree


def test_a_round_trip_changes_no_byte(tmp_path, folder, exported, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(exported / ".git"))  # As in a git hook.
    again = upstream_tree(tmp_path / "second")
    patches.commit_series(again, folder)
    assert (again / "file.py").read_text() == (exported / "file.py").read_text()
    assert patches.render(again) == {
        path.name: path.read_bytes() for path in folder.iterdir()
    }
    assert (folder / "series").read_text() == "cpu-z.patch\npoc-a.patch\n"


def test_changed_context_is_not_fuzzed_over(tmp_path, folder, exported):
    moved = upstream_tree(tmp_path / "second", ["other\n", *LINES[1:]])
    with pytest.raises(BuildError, match=r"cpu-z\.patch does not apply"):
        patches.commit_series(moved, folder)


def test_a_commit_without_a_name_loses_no_patch(folder, exported):
    commit_change(exported, 9, "")
    with pytest.raises(BuildError, match="needs its own `Patch:"):
        patches.export(exported, folder)
    assert len(series.read(folder)) == 2


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("cpu-z.patch", "does not list: poc-a.patch"),
        ("cpu-z.patch poc-a.patch gone.patch", "missing files: gone.patch"),
        ("poc-a.patch cpu-z.patch", "must come first"),
    ],
)
def test_a_wrong_series_is_named(folder, exported, listed, message):
    (folder / "series").write_text(listed)
    with pytest.raises(BuildError, match=message):
        series.read(folder)


def test_a_patch_must_say_why(folder, exported):
    path = folder / "poc-a.patch"
    path.write_text(path.read_text().replace("Why:", "So:"))
    with pytest.raises(BuildError, match="has no `Why:`"):
        series.read(folder)
