"""The manual's pages, split into prose, code blocks and shell commands."""

import re
import shlex
from contextlib import suppress
from typing import NamedTuple

import pytest

from tests.support.data import ROOT

FOLDERS = (".", "docs", "planning-poc", "tests/data/gpu")
PAGES = sorted(page for folder in FOLDERS for page in (ROOT / folder).glob("*.md"))
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)

_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    can_run: bool
    language: str
    text: str


def blocks(page):
    found = _BLOCK.findall(page.read_text())
    return [Block(not excuse, language, text) for excuse, language, text in found]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(script):
    """Each command's text and its words. A quote or a backslash can span lines."""
    text = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        text += line
        with suppress(ValueError):  # A quote is still open.
            words = shlex.split(text, comments=True)
            while words and re.match(r"[A-Z_]+=", words[0]):
                del words[0]
            if words:
                yield text, [words[0].rpartition("/")[2], *words[1:]]
            text = ""
    assert not text, f"a quote is never closed: {text}"
