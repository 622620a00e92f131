"""How the build finds nvcc and CUTLASS, and what it does without them."""

import shutil
import zipfile

import pytest

from tests.support import nvcc
from tools import distribution, sm120, upstream
from tools.common import BuildError
from tools.distribution import Flavour


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    def make(script):
        (path := tmp_path / "nvcc").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CUDACXX", str(path))

    monkeypatch.setenv("POC_BUILD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("POC_CUTLASS_DIR", raising=False)
    return make


@pytest.mark.parametrize("too_old", [False, True])
def test_without_a_suitable_nvcc_the_build_says_so_and_goes_on(
    fake_nvcc, tmp_path, capsys, too_old
):
    fake_nvcc("echo Unsupported gpu architecture; exit 1")
    if not too_old:
        (tmp_path / "nvcc").unlink()
    (package := tmp_path / "vllm").mkdir()
    assert Flavour(cpu=False).build_requirements() == []
    distribution.add_sm120_kernels(package)
    said = capsys.readouterr().err
    assert "building without the SM120 kernels" in said
    assert ("Unsupported gpu architecture" if too_old else "was found") in said
    assert not list(package.iterdir())


def test_only_the_forks_cuda_flavour_builds_them_and_it_needs_no_torch(fake_nvcc):
    fake_nvcc("echo 13.0")
    assert Flavour(cpu=False).build_requirements() == ["cmake>=3.26", "ninja"]
    assert Flavour(cpu=False, stock=True).build_requirements() == []
    assert not Flavour(cpu=True).wants_sm120


def test_the_cache_key_follows_the_sources_the_compiler_and_cutlass(
    fake_nvcc, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        sm120, "SOURCES", shutil.copytree(sm120.SOURCES, tmp_path / "sources")
    )
    (header := tmp_path / "cutlass/include/cute/tensor.hpp").parent.mkdir(parents=True)
    header.write_text("")
    fake_nvcc("echo 13.0")
    seen = {sm120.Compiler.find().library}
    assert sm120.Compiler.find().library in seen
    for change in (
        lambda: fake_nvcc("echo 13.1"),
        lambda: (sm120.SOURCES / "gemm.cuh").write_text(""),
        lambda: (sm120.SOURCES / "common.options").write_text(""),
        lambda: monkeypatch.setenv("POC_CUTLASS_DIR", str(tmp_path / "cutlass")),
        lambda: header.write_text("// newer"),
    ):
        change()
        library = sm120.Compiler.find().library
        assert library not in seen
        seen.add(library)


def test_a_folder_that_is_not_cutlass_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("POC_CUTLASS_DIR", str(tmp_path))
    with pytest.raises(BuildError, match=r"POC_CUTLASS_DIR: .* has no include/cute"):
        sm120.local_cutlass()


@pytest.mark.slow
def test_cmake_checks_the_wheels_hash_and_takes_a_local_copy(tmp_path, monkeypatch):
    compiler = nvcc.compiler()
    monkeypatch.setenv("POC_BUILD_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "false.whl", "w") as wheel:
        wheel.writestr("include/cute/tensor.hpp", "#error the local copy")
        wheel.extractall(tmp_path / "cutlass")
    monkeypatch.setattr(upstream, "cutlass", lambda: tmp_path / "false.whl")
    with pytest.raises(BuildError, match="does not match expected value"):
        compiler.build_library()
    monkeypatch.setenv("POC_CUTLASS_DIR", str(tmp_path / "cutlass"))
    with pytest.raises(BuildError, match="#error the local copy"):
        compiler.build_library()
    assert not compiler.library.exists()
