"""Build the SM120 kernels, once per content hash."""

import functools
import os
import shutil
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tools import native, upstream
from tools.common import PIN, ROOT, BuildError, cache_dir, fingerprint, once, run

SOURCES = ROOT / "csrc/sm120"
LIBRARY = "_sm120.so"
_WAY_OUT = "(CUDACXX=none builds without them)"


def local_cutlass() -> Path | None:
    """The user's own copy of CUTLASS, if they name one."""
    if not (chosen := os.environ.get("POC_CUTLASS_DIR")):
        return None
    if not Path(chosen, "include/cute/tensor.hpp").exists():
        raise BuildError(f"POC_CUTLASS_DIR: {chosen} has no include/cute/tensor.hpp")
    return Path(chosen).resolve()


def _cutlass_key() -> str:
    if local := local_cutlass():
        return fingerprint(p for p in (local / "include").rglob("*") if p.is_file())
    return PIN.sha256["cutlass"]


def _cutlass_headers(scratch: Path) -> Path:
    if local := local_cutlass():
        return local / "include"
    prefix = "cutlass_library/source/include/"
    with zipfile.ZipFile(upstream.cutlass()) as wheel:
        wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(prefix)])
    return scratch / prefix


@functools.cache
def _objection(nvcc: str, arch: str) -> str:
    """Why `nvcc` is unusable, or "".

    Preprocessing an empty file shows whether it is too old or rejects the installed
    g++.
    """
    command = (nvcc, f"-arch={arch}", "-E", "-x", "cu", os.devnull, "-o", os.devnull)
    try:
        run(*command, failure=f"{nvcc} cannot compile for {arch}")
    except BuildError as error:
        return str(error).removeprefix("error: ")
    return ""


class NoCompiler(BuildError):
    pass


@dataclass(frozen=True)
class Compiler:
    """An nvcc that can compile for `arch`."""

    nvcc: str
    arch: str

    @classmethod
    def find(cls, arch: str = "sm_120f") -> "Compiler":
        home = os.environ.get("CUDA_HOME")
        usual = [f"{home}/bin/nvcc"] * bool(home) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
        names = [chosen] if (chosen := os.environ.get("CUDACXX")) else usual
        objections = []
        for nvcc in filter(None, map(shutil.which, names)):
            if not (objection := _objection(nvcc, arch)):
                return cls(nvcc, arch)
            objections.append(objection)
        raise NoCompiler(objections[0] if objections else f"no `{names[0]}` was found")

    def _cached(self, name: str, more: Iterable[Path], *facts: str) -> Path:
        patterns = ("*.h", "*.cuh", "common.options", f"{self.arch}.options")
        files = [path for pattern in patterns for path in SOURCES.glob(pattern)]
        versions = [
            run(program, "--version", failure=f"{program} does not run").decode()
            for program in (self.nvcc, "gcc")
        ]
        key = fingerprint([*files, *more], _cutlass_key(), *versions, *facts)
        return cache_dir() / "native" / key / name

    @property
    def library(self) -> Path:
        """Where `build_library` leaves the wheel's library."""
        files = [SOURCES / "library.cu", SOURCES / "CMakeLists.txt"]
        return self._cached(LIBRARY, files)

    def build_library(self) -> Path:
        def make(folder: Path) -> None:
            local = local_cutlass()
            program = native.configure(
                SOURCES,
                folder,
                f"-DCMAKE_CUDA_COMPILER={self.nvcc}",
                f"-DCMAKE_CUDA_FLAGS={self._libraries()}",
                f"-DCUTLASS_WHEEL={'unused' if local else upstream.cutlass()}",
                f"-DFETCHCONTENT_SOURCE_DIR_CUTLASS={local or ''}",
                failure=f"CMake cannot configure the SM120 kernels {_WAY_OUT}",
            )
            run(
                program,
                "--build",
                folder,
                failure=f"the SM120 kernels do not compile {_WAY_OUT}",
            )

        return once(self.library, make)

    def build(self, source: Path, *flags: str) -> Path:
        """Compile and link one file with nvcc alone."""

        def make(folder: Path) -> None:
            run(
                *(self.nvcc, source, "-o", folder / source.stem),
                *flags,
                f"--options-file={SOURCES / 'common.options'}",
                f"--options-file={SOURCES / self.arch}.options",
                *("-I", SOURCES, "-I", _cutlass_headers(folder), self._libraries()),
                failure=f"{source.name} does not compile",
            )

        return once(self._cached(source.stem, [source], *flags), make)

    def _libraries(self) -> str:
        # NVIDIA's wheels keep the runtime in lib, and their nvcc looks in lib64.
        return f"-L{Path(self.nvcc).resolve().parent.parent / 'lib'}"
