"""How the build finds its inputs, and how it fails."""

import os
import subprocess
import sys
import threading
import time
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.data import ROOT
from tools import indexes, upstream
from tools.common import PIN, BuildError
from tools.distribution import Flavour


@pytest.fixture
def local_index(tmp_path, monkeypatch):
    """An index with a false sdist, named in a pip configuration file."""
    project = tmp_path / "simple/vllm"
    project.mkdir(parents=True)
    name = f"vllm-{PIN.version}.tar.gz"
    (project / name).write_text("not upstream's")
    (project / "index.html").write_text(f'<a href="{name}">{name}</a>')
    url = project.parent.as_uri()
    (tmp_path / "pip.conf").write_text(
        f"[install]\nindex-url = {url}\nextra-index-url =\n"
    )
    for variable in list(os.environ):
        if variable.startswith(("PIP_", "UV_")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("POC_BUILD_CACHE", str(tmp_path / "cache"))
    return url


def test_a_wrong_hash_is_named_and_not_cached(local_index, tmp_path):
    assert indexes.main_index() == local_index
    with pytest.raises(
        BuildError, match=f"wrong SHA-256 .* pins {PIN.sha256['sdist']}"
    ):
        upstream.sdist()
    assert not list((tmp_path / "cache/downloads").iterdir())


def test_an_index_without_the_wheel_is_named(local_index):
    with pytest.raises(BuildError, match="your package index has no vllm"):
        upstream.wheel()


@pytest.mark.slow
def test_a_mirror_may_take_its_time_over_a_file(local_index, tmp_path, monkeypatch):
    class Mirror(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith(".tar.gz"):
                time.sleep(11)  # By itself, unearth waits 10 s.
            super().do_GET()

    with HTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path)) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{mirror.server_port}/simple"
        monkeypatch.setenv("PIP_INDEX_URL", url)
        with pytest.raises(BuildError, match="wrong SHA-256"):
            upstream.sdist()
        mirror.shutdown()


def test_a_missing_compiler_is_one_line_before_any_work(tmp_path):
    env = os.environ | {"CXX": "no-such-c++", "VLLM_TARGET_DEVICE": "cpu"}
    command = [sys.executable, "-m", "tools.install", tmp_path / "venv"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "needs a C++ compiler" in line
    assert not (tmp_path / "venv").exists()


def test_an_unknown_flavour_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "tpu")
    with pytest.raises(BuildError, match="must be cpu or cuda"):
        Flavour.from_env()


def test_a_supplied_wheel_of_the_pinned_version_is_the_base(tmp_path, monkeypatch):
    def supply(version):
        with zipfile.ZipFile(tmp_path / "base.whl", "w") as wheel:
            metadata = f"Name: vllm\nVersion: {version}\nRequires-Dist: its-own\n"
            wheel.writestr("vllm.dist-info/METADATA", metadata)

    monkeypatch.setenv("POC_BASE_WHEEL", str(tmp_path / "base.whl"))
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cuda")
    supply(f"{PIN.version}+cu129")
    assert Flavour.from_env().requirements() == [
        "its-own",
        "scipy",
        "matplotlib",
        "orjson",
    ]
    supply("0.1.0")
    with pytest.raises(BuildError, match=r"is vllm 0\.1\.0, but the patches are for"):
        Flavour.from_env()
