"""What the manual points at exists: links, files, targets, flags and Python names."""

import inspect
import pkgutil
import re
from functools import cache

from tests.docs.pages import PAGES, blocks, commands, each_page, prose
from tests.support.data import ROOT
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

OUR_FOLDERS = "benchmarks|csrc|deploy|docs|examples|patches|tests|tools|vllm"
OTHER_PROGRAMS_FLAGS = {
    "--build-arg",
    "--index-url",
    "--no-deps",
    "--reject",
    "--stdout",
}


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for target in re.findall(r"\]\(([^)]+)\)", prose(page)):
        if not target.startswith("http"):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def code(page):
    """Inline code, and shell commands."""
    scripts = [block.text for block in blocks(page) if block.language == "sh"]
    return re.findall(r"`([^`]+)`", prose(page)), scripts


@cache
def serve_parser():
    return make_arg_parser(FlexibleArgumentParser())


@cache
def known_flags():
    sources = [
        path.read_text()
        for folder in ("benchmarks", "examples", "tests/nullgpu", "tools", "vllm")
        for path in (ROOT / folder).rglob("*.py")
    ]
    ours = re.findall(r"""["'](--[\w-]+)""", "".join(sources))
    return {*ours, *serve_parser()._option_string_actions, *OTHER_PROGRAMS_FLAGS}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(ROOT / "README.md")}
    manual = [page for page in PAGES if page.name != "README.md"]
    assert [page.name for page in manual if page not in listed] == []


@each_page
def test_the_files_modules_and_targets_that_it_names_exist(page):
    spans, scripts = code(page)
    text = "\n".join([*spans, *scripts])
    paths = re.findall(rf"(?<![\w/.])(?:{OUR_FOLDERS})/[\w./-]*[\w/]", text)
    modules = re.findall(r"(?<![\w/.])(?:benchmarks|tests|tools)(?:\.\w+)+", text)
    paths += [module.replace(".", "/") for module in modules]
    missing = [p for p in paths if not {ROOT / p, ROOT / f"{p}.py"} & our_paths()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    missing += set(re.findall(r"^make ([\w-]+)", text, re.M)) - set(targets)
    assert missing == []


@cache
def our_paths():
    folders = [ROOT / folder for folder in OUR_FOLDERS.split("|")]
    return {*folders, *(path for folder in folders for path in folder.rglob("*"))}


def test_a_nonces_life_names_real_files():
    text = (ROOT / "docs/architecture.md").read_text()
    [section] = re.findall(r"## The life of a nonce(.*?)\n## ", text, re.S)
    files = re.findall(r"`([\w/]+\.py)`", section)
    assert files
    assert [name for name in files if not (ROOT / "vllm/poc" / name).exists()] == []


@each_page
def test_the_flags_that_it_names_exist(page):
    spans, scripts = code(page)
    flags = re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w-])", "\n".join(spans))
    assert set(flags) - known_flags() == set()
    for script in scripts:
        for _, words in commands(script):
            if words[:2] == ["vllm", "serve"] and "$FLAGS" not in words:
                serve_parser().parse_args(words[2:])


def test_public_names_take_the_arguments_that_the_manual_gives():
    rows = re.findall(
        r"^\| `(vllm[\w.]+)` \|(.*)", prose(ROOT / "docs/python.md"), re.M
    )
    assert rows
    for module, row in rows:
        names = re.findall(r"`([\w.]+)(?:\((.*?)\))?`", row.partition("|")[0])
        assert names
        for name, arguments in names:
            found = pkgutil.resolve_name(f"{module}:{name}")
            if arguments:
                given = arguments.split(", ")
                taken = [p for p in inspect.signature(found).parameters if p != "self"]
                assert taken[: len(given)] == given, name
