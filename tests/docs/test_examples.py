"""Run the manual's examples as a reader would, against SmolLM2. Only the port differs.

Commands that install, build or start a server are left to `test_references.py`.
"""

import asyncio
import json
import re
import subprocess
from importlib import import_module

import pytest
from yarl import URL

from examples import demo
from tests.docs.pages import PAGES, blocks, commands
from tests.perturb.client import put_recipe, recipe_of
from tests.support.data import ROOT, SMOLLM2, TOLERANCE
from tests.support.oracle import worst_distance
from tests.support.server import ONE_PROCESS, Server
from vllm.fork.commands import launch
from vllm.fork.registry import FEATURES

pytestmark = pytest.mark.slow

README = ROOT / "README.md"
SUBCOMMANDS = {f.name: f.command for f in FEATURES if f.name in ("poc", "perturb")}
OFFLINE = {"calibrate", "compare", "export"}
# An error's status would otherwise pass for success.
STRICT_CURL = 'curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'


def is_call(words):
    return words[0] == "curl" or (words[0] == "vllm" and words[1] in SUBCOMMANDS)


def is_example(block):
    if block.language == "sh":
        return block.can_run and any(is_call(w) for _, w in commands(block.text))
    return block.can_run and block.language in ("python", "console")


class Reader:
    def __init__(self, server, capsys):
        self.url, self.capsys = server.url, capsys
        self.names = {"__name__": "__main__"}

    def localised(self, text):
        return re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", self.url, text)

    def shell(self, script, statuses=(0,)):
        """What the script's calls print."""
        printed = ""
        for text, words in commands(self.localised(script)):
            if words[0] == "curl":
                bash = ["bash", "-o", "pipefail", "-c", STRICT_CURL + text]
                done = subprocess.run(bash, capture_output=True, text=True)
                assert done.returncode == 0, (text, done.stdout, done.stderr)
                printed += done.stdout
            elif is_call(words):
                argv = words[2:] + [f"--url={self.url}"] * (words[2] not in OFFLINE)
                self.capsys.readouterr()
                status = import_module(SUBCOMMANDS[words[1]]).main(argv)
                output = self.capsys.readouterr()
                assert status in statuses, (text, output)
                printed += output.out
        return printed

    def follow(self, block):
        if block.language == "python":
            exec(self.localised(block.text), self.names)
        elif block.language == "sh":
            self.shell(block.text)
        else:
            command, _, shown = block.text.removeprefix("$ ").partition("\n")
            assert self.shell(command, statuses=(0, 2)) == shown


@pytest.fixture(scope="module")
def server():
    flags = [f"--enable-{name}" for name in ("poc", "perturb", "tinker", "replay")]
    flags += ["--sampling-noise=philox", "--perturb-members=4"]
    with Server(SMOLLM2["model"], *flags, env=ONE_PROCESS) as server:
        yield server


@pytest.fixture
def reader(server, capsys, tmp_path, monkeypatch):
    for folder in ("benchmarks", "examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    start = recipe_of(server)
    yield Reader(server, capsys)
    put_recipe(server, start)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(is_example, blocks(page)))],
    ids=lambda page: page.name,
)
def test_its_examples_run(page, reader):
    for block in filter(is_example, blocks(page)):
        reader.follow(block)


def test_the_readme_shows_the_real_reply(reader):
    [request] = [b.text for b in blocks(README) if b.text.startswith("curl")]
    [shown] = [json.loads(b.text) for b in blocks(README) if b.language == "json"]
    reply = json.loads(reader.shell(request))
    assert worst_distance(reply["artifacts"], shown["artifacts"]) < TOLERANCE
    varying = dict.fromkeys(("artifacts", "request_id"))
    assert reply | varying == shown | varying


def test_the_readme_shows_what_the_demo_prints(server, capsys):
    def steady(line):
        """Times and rates vary, and a vector's last bits depend on the processor."""
        return re.sub(r"\d+(?= s$| nonces| a minute)|(?<=b64': ')[^']+", "", line)

    started = launch.Server(URL(server.url), "", server.process, server.log_path)
    asyncio.run(demo.demonstrate(started))
    printed = capsys.readouterr().out.splitlines()
    assert printed
    shown = set(map(steady, README.read_text().splitlines()))
    assert [line for line in printed if steady(line) not in shown] == []
