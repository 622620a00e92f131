"""`make gpu-check`: its checks pass on a right server, and fail on a planted fault."""

import json
import sys

import psutil
import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import poc_checks, results, runner
from benchmarks.gpu.cases import PART_SECONDS, PARTS
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.models import FLOAT32
from benchmarks.gpu.report import Report
from benchmarks.gpu.results import Recorder, Skip, at_most
from benchmarks.gpu.servers import CHECKS
from benchmarks.gpu.subject import Subject
from tests.perturb import checkpoints
from tests.support.client import Client
from tests.support.data import ROOT
from tests.support.receiver import wait_until
from vllm.fork.commands.report import Exit, exit_status
from vllm.poc.kernels import Kernels


@pytest.fixture
def outcome(tmp_path):
    """What a check leaves in its case's file."""

    def run(check, has_numbers=True):
        Recorder(tmp_path / "results", has_numbers).run("check", check)
        [result] = results.read(tmp_path / "results")
        return result

    return run


@pytest.fixture(scope="module")
def right(served):
    return Subject(served, checkpoints.read(served.model), FLOAT32)


@pytest.fixture(scope="module")
def faulty(served):
    """As if the server had loaded one matrix of one layer transposed."""
    tensors = checkpoints.read(served.model)
    name = "model.layers.2.mlp.down_proj.weight"
    return Subject(served, tensors | {name: tensors[name].T.contiguous()}, FLOAT32)


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_a_right_server_and_fails_a_faulty_one(
    name, right, faulty, outcome
):
    passed = outcome(CHECKS[name](right))
    assert (passed.status, passed.note) == ("passed", ""), passed
    failed = outcome(CHECKS[name](faulty))
    # Without a note, it was a number that failed, and no exception.
    assert (failed.status, failed.note) == ("failed", ""), failed


@pytest.mark.parametrize(("sigma", "status"), [(0, "passed"), (0.001, "failed")])
def test_parity_sees_a_slightly_different_model(
    right, outcome, monkeypatch, sigma, status
):
    """A member of the same server stands in for the server without PoC."""

    class Keyed(poc_checks.Engine):
        def __init__(self, name, url, api_key, *args, **options):
            super().__init__(name, url, "tml-key", *args, **options)

        def identify(self, model):
            self.model = model

    monkeypatch.setattr(poc_checks, "Engine", Keyed)
    other = Client(right.server.url, f"base@seed=1,sigma={sigma}")
    result = outcome(poc_checks.parity(right, other, FLOAT32.logprob))
    assert (result.status, result.note) == (status, "")


def test_one_wrong_element_fails_a_kernel(outcome, monkeypatch):
    def check():
        return outcome(gpu_check.every_check(torch.device("cpu"), 256)["reflection"])

    def reflect(*args, right=Kernels.reflect):
        out = right(*args)
        out[-1, -1] *= 1.01
        return out

    assert check().status == "passed"
    monkeypatch.setattr(Kernels, "reflect", reflect)
    assert check().status == "failed"


@pytest.mark.parametrize("values", [[float("nan"), 0], [0, float("nan")], [0, 2]])
def test_a_nan_is_beyond_every_limit(values):
    assert not at_most("error", values, 1)[1]


def test_the_null_gpu_passes_nothing_but_can_fail(outcome):
    def raising(error):
        yield "right so far", True
        raise error

    assert outcome([("wrong", False)], has_numbers=False).status == "ran"
    assert outcome(raising(ImportError("x")), has_numbers=False).status == "failed"
    assert outcome(raising(Skip("no such card"))).status == "skipped"


_CASE = """
import os, subprocess, sys, time
sys.path.insert(0, {root!r})
from pathlib import Path
from benchmarks.gpu.results import Recorder

def check():
    yield "a | b <i>", True
    {body}

Recorder(Path(sys.argv[1])).run("check", check())
"""
_BODIES = {
    "hangs": "print(subprocess.Popen(['sleep', '99'], start_new_session=True).pid, "
    "flush=True); time.sleep(99)",
    "crashes": "print('last words', flush=True); os.kill(os.getpid(), 9)",
    "raises": "raise ValueError('the cause')",
    "passes": "pass",
}


def test_a_case_that_hangs_or_crashes_stops_no_other_and_keeps_its_log(tmp_path):
    launches = [
        runner.Launch(
            name,
            [sys.executable, "-c", _CASE.format(root=str(ROOT), body=body)],
            5 if name == "hangs" else 60,
        )
        for name, body in _BODIES.items()
    ]
    report = Report(Machine(2, {"vllm": "1.2"}), "today", [*_BODIES])
    for case in runner.run(launches, 2, tmp_path):
        assert not report.passed
        report.add(case)
    report.write(tmp_path)

    saved = json.loads((tmp_path / "report.json").read_text())
    found = {c["name"]: (c["error"], c["checks"][0]["note"]) for c in saved["cases"]}
    assert found == {
        "hangs": ("it was stopped after 5 s", "it never ended"),
        "crashes": ("it exited with status -9", "it never ended"),
        "raises": ("", "ValueError: the cause"),
        "passes": ("", ""),
    }
    assert not saved["passed"]
    assert [case.name for case in report.cases if not case.failed] == ["passes"]
    text = (tmp_path / "report.md").read_text()
    assert "**FAILED: " in text
    assert r"| a \| b \<i> |" in text
    assert "last words" in (tmp_path / "crashes.log").read_text()
    server = int((tmp_path / "hangs.log").read_text().split()[-1])
    wait_until(
        lambda: (
            not psutil.pid_exists(server)
            or psutil.Process(server).status() == psutil.STATUS_ZOMBIE
        )
    )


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
