"""`examples/evolution.py` on the two shared servers, which serve the same model."""

import runpy
import sys

import pytest

from tests.perturb.client import checksums
from tests.support.data import ROOT


def resume(server, version="default"):
    server.ok("/perturbation/resume", {"base_version": version})


@pytest.fixture
def evolve(served, served_on_gpu_runner, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        """The versions that it printed."""
        plot = tmp_path / "curve.png"
        options = ["--api-key=tml-key", "--generations=2", "--pairs=2", "--signs"]
        monkeypatch.setattr(sys, "argv", ["", *arguments, *options, f"--plot={plot}"])
        runpy.run_path(str(ROOT / "examples/evolution.py"))
        assert plot.read_bytes().startswith(b"\x89PNG")
        lines = capsys.readouterr().out.splitlines()[:-1]
        return [line.partition(": ")[2].partition(",")[0] for line in lines]

    yield run
    resume(served)
    resume(served_on_gpu_runner)


def test_two_servers_resume_one_servers_run_and_reach_its_weights(
    evolve, served, served_on_gpu_runner
):
    both = served.url, served_on_gpu_runner.url
    start, middle, end = evolve(served.url)
    alone = checksums(served)
    assert start == "default"
    assert len({start, middle, end}) == 3
    with pytest.raises(SystemExit, match=f"weights differ.*{end}"):
        evolve(*both)

    assert evolve(*both, f"--resume={middle}") == [middle, end]
    assert checksums(served) == checksums(served_on_gpu_runner) == alone
