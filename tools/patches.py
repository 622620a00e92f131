"""Edit the patch series as git commits: `python -m tools.patches --help`."""

import argparse
import re
import tempfile
from pathlib import Path

from tools import pins, series, upstream
from tools.common import ROOT, BuildError
from tools.series import PATCHES, git

SCRATCH = ROOT / "build" / "upstream"
LINE_LIMIT = 400
_NAME_LINE = re.compile(r"^Patch: ([\w.-]+\.patch)\n", re.MULTILINE)


def commit_series(tree: Path, folder: Path = PATCHES) -> None:
    """Turn `tree` into a repository: tag `upstream`, then a commit per patch."""
    git(tree, "init", "--quiet", "--initial-branch=series")
    git(tree, "config", "user.name", "patch series")
    git(tree, "config", "user.email", "")
    git(tree, "config", "gc.auto", "0")

    def commit(message: str) -> None:
        git(tree, "add", "--all", "--force")
        git(tree, "commit", "-q", "--cleanup=verbatim", "-F-", stdin=message.encode())

    commit("Upstream\n")
    git(tree, "tag", "upstream")
    for patch in series.read(folder):
        series.apply(patch, tree)
        commit(f"{patch.header}\nPatch: {patch.path.name}\n")


def render(tree: Path) -> dict[str, bytes]:
    """The content of `patches/` that the commits in `tree` stand for."""
    if git(tree, "status", "--porcelain", "--untracked-files=no"):
        raise BuildError(f"{tree} has uncommitted changes")
    files: dict[str, bytes] = {}
    for commit in git(tree, "rev-list", "--reverse", "upstream..").decode().split():
        message = git(tree, "log", "-1", "--format=%B", commit).decode()
        name = _NAME_LINE.search(message)
        if name is None or name[1] in files:
            raise BuildError(
                f"commit {commit[:8]} needs its own `Patch: NAME.patch` line"
            )
        diff = git(tree, "diff", "--no-renames", f"{commit}^", commit)
        # Blob hashes would change a patch whenever an earlier one touches its file.
        diff = re.sub(rb"(?m)^index \w+\.\.\w+.*\n", b"", diff)
        files[name[1]] = _NAME_LINE.sub("", message).rstrip().encode() + b"\n\n" + diff
    return files | {"series": "".join(f"{name}\n" for name in files).encode()}


def export(tree: Path, folder: Path = PATCHES) -> None:
    files = render(tree)
    for stale in folder.glob("*.patch"):
        stale.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    series.read(folder)


def edit(tree: Path) -> None:
    if tree.exists():
        raise BuildError(f"{tree} exists: export what you need from it, then delete it")
    upstream.unpack(tree, binaries=False)
    commit_series(tree)


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        edit(Path(folder, "tree"))
        files = render(Path(folder, "tree"))
    if stale := [
        name for name in files if files[name] != (PATCHES / name).read_bytes()
    ]:
        raise BuildError(
            f"not in exported form (edit, then export): {', '.join(stale)}"
        )
    added, pinned = len(pins.added_lines()), pins.read()
    print(
        f"{len(files) - 1} patches survive the round trip; they add {added} lines. "
        f"{len(pinned['names'])} names of upstream are pinned, "
        f"and the signatures of {len(pinned['overrides'])} more that we override"
    )
    if added >= LINE_LIMIT:
        raise BuildError(f"the series must add fewer than {LINE_LIMIT} lines")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.patches")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in [
        ("edit", "apply the series to a scratch tree, one commit per patch"),
        ("export", "write the scratch tree's commits back to patches/"),
    ]:
        command = commands.add_parser(name, help=text)
        command.add_argument("tree", nargs="?", type=Path, default=SCRATCH)
    commands.add_parser("check", help="fail unless edit and export change no byte")
    commands.add_parser("pin", help="bring patches/pinned.toml up to date")
    args = parser.parse_args()
    if args.command == "check":
        check()
    elif args.command == "pin":
        pins.rewrite()
    elif args.command == "edit":
        edit(args.tree)
        print(f"The series is in {args.tree}, on top of the tag `upstream`.")
    else:
        export(args.tree)


if __name__ == "__main__":
    main()
