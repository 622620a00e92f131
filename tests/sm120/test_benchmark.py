"""The GPU script, as far as it goes without one. No test here looks at a time."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import sm120 as script
from tests.sm120 import stand_ins
from tests.support.data import ROOT
from tools.common import PIN


def test_it_starts_with_no_vllm_and_says_that_it_needs_a_gpu(tmp_path):
    for path in Path(sysconfig.get_path("platlib")).iterdir():
        if not path.name.startswith(("vllm", "unearth", "cmake", "ninja")):
            (tmp_path / path.name).symlink_to(path)
    command = [sys.executable, "-S", ROOT / "benchmarks/sm120.py"]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("No CUDA GPU"), done.stderr


def test_every_race_runs_and_reports_each_rival(samples, monkeypatch, capsys):
    small = {"BATCHES": (4,), "WEIGHTS": ((128, 256),), "NUM_EXPERTS": 8, "HIDDEN": 128}
    for name, value in small.items():
        monkeypatch.setattr(script, name, value)
    monkeypatch.setattr(script, "capture", lambda call, _: SimpleNamespace(replay=call))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stand_ins.replace_triton(monkeypatch)
    stand_ins.replace_quantizers(monkeypatch)
    stand_ins.replace_upstream(monkeypatch)
    for races in (script.dense_races, script.moe_races):
        for race in races(samples, with_vllm=True):
            script.run_race(*race, rounds=1)
    lines = capsys.readouterr().out.splitlines()
    assert [line[13:36].strip() for line in lines if "speed over" in line] == [
        "torch, bfloat16",
        "torch, per-tensor FP8",
        "vLLM's CUTLASS",
        "torch, bfloat16",
        "vLLM's Triton",
    ]


@pytest.mark.parametrize(
    ("version", "usable"),
    [(PIN.version, True), (f"{PIN.version}+poc.1.cpu", False), ("0.1.0", False)],
)
def test_only_a_cuda_build_of_the_pinned_vllm_is_a_rival(monkeypatch, version, usable):
    monkeypatch.setattr(script, "metadata", SimpleNamespace(version=lambda _: version))
    assert script.has_upstream() == usable
