"""`make gpu-check` itself: its report, its exit codes, and cases that go wrong."""

import json
import sys

import psutil
import pytest
import torch

from benchmarks.gpu import __main__ as command
from tests.gpu import test_kernels
from tests.gpu.cases import PART_SECONDS, PARTS, Case, Machine
from tests.gpu.plugin import Found, Result
from tests.support.processes import is_alive
from tests.support.receiver import wait_until
from vllm.fork.commands.report import Exit, exit_status
from vllm.poc.kernels import Kernels

_CASE = """
import os, subprocess, time
import pytest

pytestmark = pytest.mark.gpu(case={name!r})

@pytest.fixture(scope="module")
def server():
    {fixture}

def test_first(server, found):
    found("a | b <i>")
    {body}

def test_second(server):
    pass
"""
_HANG = "print(subprocess.Popen(['sleep', '99']).pid); time.sleep(99)"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command, and gives its exit code and the cases of its report."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpu", "--cpu", f"--out={tmp_path}", *words])
        status = exit_status(command.main)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["passed"] == (status == 0)
        return status, {case["name"]: case for case in report["cases"]}

    return run


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Puts small cases in the place of the real ones."""
    cases = []
    monkeypatch.setattr(command, "PARTS", {"correctness": cases})

    def add(name, body="pass", fixture="pass", max_seconds=600):
        file = tmp_path / f"test_{name}.py"
        file.write_text(_CASE.format(name=name, body=body, fixture=fixture))
        cases.append(Case(name, str(file), max_seconds, needs_gpu=False))

    return add


def notes(case):
    return [(check["status"], check["note"]) for check in case["checks"]]


def test_the_triton_kernels_pass_under_the_interpreter(check, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    status, cases = check("--cases=kernels", "--patience=10")
    findings = [each for c in cases["kernels"]["checks"] for each in c["findings"]]
    assert (status, len(findings)) == (0, 46)


def test_one_wrong_element_fails_a_kernel(monkeypatch):
    def reflect(*args, right=Kernels.reflect):
        out = right(*args)
        out[-1, -1] *= 1.01
        return out

    monkeypatch.setattr(Kernels, "reflect", reflect)
    monkeypatch.setattr(test_kernels, "ROWS", 2)
    result, cpu = Result("reflection"), torch.device("cpu")
    torch.manual_seed(0)
    test_kernels.test_reflection(Kernels.for_device(cpu), cpu, Found(result))
    assert len(result.wrong) == len(result.findings) > 0


@pytest.mark.parametrize("values", [[float("nan"), 0], [0, float("nan")], [0, 2]])
def test_a_nan_is_beyond_every_limit(values):
    Found(result := Result("check")).at_most("error", values, 1)
    assert result.wrong


def test_a_case_that_goes_wrong_stops_no_other(check, offer, tmp_path):
    offer("crashes", "print('last words'); os.kill(os.getpid(), 9)")
    offer("raises", "raise ValueError('the cause')")
    offer("miscounts", "found('a sum', False)")
    offer("cannot_start", fixture="raise OSError('no server')")
    offer("skips", fixture="pytest.skip('no such card')")
    offer("passes")
    status, cases = check("--jobs=2")
    passed = ("passed", "")
    assert status == 2
    assert {name: (c["error"], *notes(c)) for name, c in cases.items()} == {
        "crashes": ("it exited with status -9", ("failed", "it never ended")),
        "raises": ("", ("failed", "ValueError: the cause"), passed),
        "miscounts": ("", ("failed", ""), passed),
        "cannot_start": ("", ("failed", "OSError: no server")),
        "skips": ("", ("skipped", "no such card")),
        "passes": ("", passed, passed),
    }
    text = (tmp_path / "report.md").read_text()
    assert r"| a \| b \<i>; WRONG: a sum |" in text
    assert "last words" in (tmp_path / "logs/crashes.log").read_text()


def test_a_case_that_hangs_is_stopped_with_its_children(check, offer, tmp_path):
    offer("hangs", _HANG, max_seconds=6)
    status, cases = check("--patience=1")
    assert (status, cases["hangs"]["error"]) == (2, "it was stopped after 6 s")
    assert notes(cases["hangs"]) == [("failed", "it never ended")]
    pid = int((tmp_path / "logs/hangs.log").read_text().split()[-1])
    wait_until(lambda: not (psutil.pid_exists(pid) and is_alive(psutil.Process(pid))))


def test_the_null_gpu_passes_nothing_but_can_fail(check, offer, monkeypatch):
    null = Machine(2, {"vllm": "1.cpu"}, is_null=True)
    monkeypatch.setattr(Machine, "find", lambda: null)
    offer("miscounts", "found('a sum', False)")
    offer("raises", "raise ImportError('x')")
    _, cases = check()
    assert notes(cases["miscounts"]) == [("ran", "")] * 2
    assert notes(cases["raises"])[0] == ("failed", "ImportError: x")


def test_the_limits_keep_each_part_within_eight_minutes():
    assert max(case.max_seconds for case in PARTS["correctness"]) <= PART_SECONDS
    assert sum(case.max_seconds for case in PARTS["timings"]) <= PART_SECONDS < 8 * 60
    offline = Machine(16, {}, capability=(9, 0), memory_gib=78)
    assert command.num_at_once(offline) >= len(PARTS["correctness"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "finds no CUDA GPU"),
        (["--cpu", "--cases=dense"], "no case matches 'dense'; choose from "),
        (["--cpu", "timings"], "choose from none"),
        (["--cpu", "--jobs=0"], "must be a whole number"),
        (["--cpu", f"--out={__file__}"], "cannot write to"),
    ],
)
def test_what_cannot_run_is_refused_by_name(words, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", *words])
    assert exit_status(command.main) == Exit.ERROR
    assert cause in capsys.readouterr().err
