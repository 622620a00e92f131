"""`patches/pinned.toml`: the names of upstream that we rely on, with their signatures.

Upstream's installed source is parsed and never imported, so code that needs a GPU is
covered too.
"""

import ast
import fnmatch
import json
import re
import sysconfig
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

from tools.common import ROOT, BuildError
from tools.series import PATCHES

FILE = PATCHES / "pinned.toml"
_UPSTREAM = Path(sysconfig.get_path("platlib"), "vllm")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
Tables = dict[str, dict[str, str]]


def read() -> Tables:
    return tomllib.loads(FILE.read_text())


@cache
def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text())


def our_modules() -> list[ast.Module]:
    return [parse(path) for path in sorted((ROOT / "vllm").rglob("*.py"))]


def added_lines() -> list[str]:
    texts = (patch.read_text() for patch in PATCHES.glob("*.patch"))
    return [
        line for text in texts for line in re.findall(r"(?m)^\+(?!\+\+ )(.*)", text)
    ]


def name_of(row: str) -> str:
    """As our code spells it: a module with dots, and a prefix without its star."""
    file, _, name = row.partition(":")
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return name.rpartition(".")[2].removesuffix("*") or module


def _signature(function: _Function) -> str:
    """What a call must agree with: no annotation, and no default's value."""
    arguments = ast.parse(f"def f({ast.unparse(function.args)}): ...").body[0]
    assert isinstance(arguments, ast.FunctionDef)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.arguments):
            node.defaults = [ast.Constant(...) for _ in node.defaults]
            node.kw_defaults = [d and ast.Constant(...) for d in node.kw_defaults]
    marks = [
        name
        for name in map(ast.unparse, function.decorator_list)
        if name in ("property", "cached_property", "staticmethod", "classmethod")
    ]
    marks += ["async"] * isinstance(function, ast.AsyncFunctionDef)
    return " ".join([*marks, f"({ast.unparse(arguments.args)})"])


def attributes(node: ast.AST) -> set[str]:
    """Those that are assigned anywhere inside `node`."""
    return {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
    }


def members(node: ast.Module | ast.ClassDef) -> dict[str, str]:
    """The names that its own statements define, each with its signature or kind."""
    found = {}
    for statement in node.body:
        if isinstance(statement, _Function):
            found[statement.name] = _signature(statement)
        elif isinstance(statement, ast.ClassDef):
            found[statement.name] = "class"
        elif isinstance(statement, ast.AnnAssign):
            found[ast.unparse(statement.target)] = "value"
        elif isinstance(statement, ast.Assign):
            found |= dict.fromkeys(map(ast.unparse, statement.targets), "value")
    return found


def _describe(row: str) -> str | None:
    """None if upstream has no such name."""
    file, _, name = row.partition(":")
    if not (_UPSTREAM / file).is_file():
        return None
    if not name:
        return "module"
    node: ast.Module | ast.ClassDef = parse(_UPSTREAM / file)
    owner, _, name = name.rpartition(".")
    if owner:
        classes = {c.name: c for c in node.body if isinstance(c, ast.ClassDef)}
        if owner not in classes:
            return None
        node = classes[owner]
    found = dict.fromkeys(attributes(node), "value") | members(node)
    if name.endswith("*"):
        return " ".join(sorted(fnmatch.filter(found, name))) or None
    return found.get(name)


@cache
def _mentioned() -> set[str]:
    """The words of our code and of our patches, without comments and docstrings."""
    texts = [line.partition("#")[0] for line in added_lines()]
    for module in our_modules():
        nodes = [*ast.walk(module)]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if not (isinstance(node, ast.Constant) and node in docstrings):
                texts += [v for _, v in ast.iter_fields(node) if isinstance(v, str)]
    text = " ".join(texts)
    dotted = re.findall(r"vllm\.([\w.]+)", text)
    return {*re.findall(r"\w+", text), *dotted}


@cache
def _find_class(file: Path, name: str) -> tuple[Path, ast.ClassDef] | None:
    """Where "Class" or "module.Class" of `file` is defined, if in vLLM or by us."""
    first, *inner = name.split(".")
    for node in ast.walk(parse(file)):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return file, node
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, source = 0, ""
        if isinstance(node, ast.ImportFrom):
            level, source = node.level, node.module or ""
        root = file.parents[level - 1] if level else _UPSTREAM.parent
        for alias in node.names:
            if (alias.asname or alias.name) == first:
                *parts, last = *source.split("."), *alias.name.split("."), *inner
                module = root.joinpath(*parts)
                for path in module.with_suffix(".py"), module / "__init__.py":
                    if path.is_relative_to(_UPSTREAM) and path.is_file():
                        return _find_class(path, last)
    return None


def _ancestors(file: Path, node: ast.ClassDef) -> Iterator[tuple[Path, ast.ClassDef]]:
    for base in node.bases:
        found = _find_class(file, ast.unparse(base).partition("[")[0])
        if found and found[1] is not node:
            yield found
            yield from _ancestors(*found)


@cache
def _overridden() -> set[str]:
    """A row for each method of upstream that one of our classes replaces."""
    ours = {_UPSTREAM / p.relative_to(ROOT / "vllm") for p in ROOT.glob("vllm/**/*.py")}
    rows = set()
    for file in ours:
        if not file.exists():
            raise BuildError(f"{file} is not installed: run `make install`")
        for node in ast.walk(parse(file)):
            if not isinstance(node, ast.ClassDef):
                continue
            family = [(file, node), *_ancestors(file, node)]
            methods = [m for f, c in family if f in ours for m in c.body]
            names = {m.name for m in methods if isinstance(m, _Function)}
            for path, theirs in (each for each in family if each[0] not in ours):
                for name in names & members(theirs).keys():
                    names.remove(name)
                    rows.add(f"{path.relative_to(_UPSTREAM)}:{theirs.name}.{name}")
    return rows


def current() -> Tables:
    """What the file should hold, given our code and the installed upstream."""
    mentioned = _mentioned()
    names = {row for row in read()["names"] if name_of(row) in mentioned}
    if gone := sorted(row for row in names if _describe(row) is None):
        raise BuildError(f"upstream no longer has: {', '.join(gone)}")
    rows = {"names": names, "overrides": _overridden() - names}
    return {
        table: {row: _describe(row) or "" for row in sorted(rows[table])}
        for table in rows
    }


def rewrite() -> None:
    lines = [
        *takewhile(lambda line: line.startswith("#"), FILE.read_text().split("\n"))
    ]
    for table, rows in current().items():
        lines += ["", f"[{table}]"]
        lines += [f"{json.dumps(row)} = {json.dumps(rows[row])}" for row in rows]
    FILE.write_text("".join(f"{line}\n" for line in lines))
