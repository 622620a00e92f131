"""Wheels as users get them: built by pip, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import checks, nvcc
from tests.support.data import ROOT
from tests.support.oracle import Oracle
from tests.support.server import ONE_PROCESS, Server
from tools import upstream
from tools.common import PIN

pytestmark = pytest.mark.slow


def run(*command, cwd, **env):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder, **env):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder, **env)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(source, folder):
    """Install into a new environment that borrows only this one's dependencies."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-deps", source, cwd=folder, VLLM_TARGET_DEVICE="cpu")
    [site] = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("platlib"))
    location = run(python, "-c", "import vllm; print(vllm.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(site)
    return python.parent


def test_the_cuda_wheel_keeps_upstreams_binaries_and_requirements(tmp_path):
    compiler = nvcc.compiler()
    wheel = build_wheel(tmp_path, VLLM_TARGET_DEVICE="cuda", CUDACXX=compiler.nvcc)
    ours, theirs = upstream.metadata(wheel), upstream.metadata(upstream.wheel())
    assert ours["Version"] == f"{PIN.version}+poc.{PIN.revision}"
    assert set(ours.get_all("Provides-Extra")) == set(theirs.get_all("Provides-Extra"))
    assert set(map(Requirement, ours.get_all("Requires-Dist"))) == set(
        map(
            Requirement,
            [*theirs.get_all("Requires-Dist"), "scipy", "matplotlib", "orjson"],
        )
    )

    def files(path):
        with zipfile.ZipFile(path) as archive:
            return {
                entry.filename: (entry.CRC, entry.external_attr >> 16 & 0o100)
                for entry in archive.infolist()
                if entry.filename.startswith("vllm/") and not entry.is_dir()
            }

    ours, theirs = files(wheel), files(upstream.wheel())
    series = "".join(path.read_text() for path in (ROOT / "patches").glob("*.patch"))
    changed = [name for name in theirs if ours.get(name) != theirs[name]]
    assert [name for name in changed if f"+++ b/{name}\n" not in series] == [
        "vllm/_version.py"
    ]
    assert "vllm/poc/kernels/triton_kernels.py" in ours
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("vllm/_sm120.so") == compiler.library.read_bytes()


def test_pip_installs_a_git_url_that_mines(tmp_path, tiny_model, receiver):
    # A snapshot, so that the test sees uncommitted work too.
    repository = tmp_path / "repository"
    ignore = shutil.ignore_patterns(
        ".git", ".venv*", "build", "dist", ".*_cache", "__pycache__"
    )
    shutil.copytree(ROOT, repository, ignore=ignore)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=",
        "-c",
        "commit.gpgsign=false",
    ]
    for args in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *args, cwd=repository)
    commit = run("git", "rev-parse", "--short", "HEAD", cwd=repository).strip()
    bin_dir = install(f"git+{repository.as_uri()}", tmp_path)
    shutil.rmtree(repository)
    model, env = tiny_model("llama"), ONE_PROCESS | {"VLLM_ENABLE_POC": "1"}
    with Server(model, env=env, bin_dir=bin_dir) as server:
        checks.assert_mines_beside_chat(server, Oracle(model), receiver)
        assert server.metric("vllm:poc_build_info", commit=commit) == 1


def test_the_stock_baseline_holds_nothing_of_poc():
    """The tests of `vllm parity` serve it."""
    [package] = ROOT.glob(".venv-stock/lib/*/site-packages/vllm")
    assert package.with_name(f"vllm-{PIN.version}+stock.cpu.dist-info").exists()
    assert not (package / "poc").exists()
    assert "poc" not in (package / "v1/request.py").read_text()
