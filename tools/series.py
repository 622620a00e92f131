"""Read the patch series and apply it.

A patch file is a header (a subject, then `Why:`, `Process:` and `Remove when:`), a
blank line and a git diff. `patches/series` gives the order. The `cpu-*` patches only
make the CPU flavour run; they come first, so they alone give a stock baseline.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from tools.common import PIN, ROOT, BuildError, run

PATCHES = ROOT / "patches"
HEADER_FIELDS = ("Why:", "Process:", "Remove when:")


@dataclass(frozen=True)
class Patch:
    path: Path
    header: str
    diff: bytes

    @property
    def is_baseline(self) -> bool:
        return self.path.name.startswith("cpu-")


def git(
    tree: Path, *args: str, failure: str = "git failed", stdin: bytes = b""
) -> bytes:
    """Run git on `tree` alone: no enclosing repository, no user settings."""
    env = {
        key: value for key, value in os.environ.items() if not key.startswith("GIT_")
    }
    env["GIT_CEILING_DIRECTORIES"] = str(tree.resolve().parent)
    env["GIT_CONFIG_GLOBAL"] = env["GIT_CONFIG_SYSTEM"] = os.devnull
    return run("git", *args, failure=failure, cwd=tree, env=env, stdin=stdin)


def _parse(path: Path) -> Patch:
    header, marker, rest = path.read_bytes().partition(b"\ndiff --git ")
    lines = header.decode().splitlines()
    for field in HEADER_FIELDS:
        if not any(line.startswith(field) for line in lines):
            raise BuildError(f"the header of {path.name} has no `{field}` line")
    return Patch(path, header.decode(), marker[1:] + rest)


def read(folder: Path = PATCHES) -> list[Patch]:
    names = (folder / "series").read_text().split()
    present = {path.name for path in folder.glob("*.patch")}
    if missing := sorted(set(names) - present):
        raise BuildError(f"patches/series lists missing files: {', '.join(missing)}")
    if unlisted := sorted(present - set(names)):
        raise BuildError(f"patches/series does not list: {', '.join(unlisted)}")
    patches = [_parse(folder / name) for name in names]
    if patches != sorted(patches, key=lambda patch: not patch.is_baseline):
        raise BuildError("the cpu-* patches must come first in patches/series")
    return patches


def apply(patch: Patch, tree: Path) -> None:
    """Apply one patch. `git apply` allows no fuzz."""
    failure = f"{patch.path.name} does not apply to vllm {PIN.version}"
    git(tree, "apply", "--whitespace=nowarn", "-", failure=failure, stdin=patch.diff)
