"""Build the native libraries with CMake, once per content hash."""

import os
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tools import series
from tools.common import PIN, ROOT, BuildError, cache_dir, fingerprint, run

_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Library:
    """A CMake target and what in this repository decides its content."""

    target: str
    sources: list[Path]

    @property
    def cached(self) -> Path:
        version = run(compiler(), "--version", failure="the C++ compiler does not run")
        key = fingerprint(
            self.sources, PIN.sha256["sdist"], PIN.torch, version.decode()
        )
        return cache_dir() / "native" / key / f"{self.target}.abi3.so"


def upstream_cpu() -> Library:
    patches = [patch.path for patch in series.read() if b"+++ b/csrc/" in patch.diff]
    cmake = [ROOT / "CMakeLists.txt", ROOT / "csrc/upstream_cpu.cmake"]
    return Library("_C_AVX2", cmake + patches)


def poc_cpu() -> Library:
    return Library("_poc_C", [ROOT / "CMakeLists.txt", *(ROOT / "csrc/cpu").iterdir()])


def compiler() -> str:
    wanted = os.environ.get("CXX")
    for name in [wanted] if wanted else ["g++", "c++"]:
        if found := shutil.which(name):
            return found
    raise BuildError(
        f"the CPU flavour needs a C++ compiler, and `{wanted or 'g++'}` was not found: "
        "install g++ 12 or newer, or point CXX at it"
    )


def _num_jobs() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))


def configure(source: Path, folder: str | Path, *options: str, failure: str) -> Path:
    """Have CMake set up a build in `folder`. Returns the CMake program."""
    import cmake
    import ninja

    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    run(
        *(program, "-S", source, "-B", folder, "-G", "Ninja"),
        f"-DCMAKE_MAKE_PROGRAM={Path(ninja.BIN_DIR, 'ninja')}",
        *options,
        failure=failure,
    )
    return program


def build(libraries: list[Library], upstream_tree: Path) -> None:
    """Make each library's `cached` file exist. `upstream_tree` is already patched."""
    missing = [library for library in libraries if not library.cached.exists()]
    if not missing:
        return
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python.h is missing: install Python's headers (python3-dev)")
    with tempfile.TemporaryDirectory() as folder:
        program = configure(
            ROOT,
            folder,
            f"-DCMAKE_CXX_COMPILER={compiler()}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DUPSTREAM_DIR={upstream_tree}",
            f"-DTORCH_VERSION={PIN.torch}",
            failure="CMake cannot configure the kernels",
        )
        for library in missing:
            run(
                *(program, "--build", folder, f"-j{_num_jobs()}", "-t", library.target),
                failure=f"{library.target} does not compile",
            )
            cached = library.cached
            cached.parent.mkdir(parents=True, exist_ok=True)
            partial = cached.with_suffix(f".{os.getpid()}")
            shutil.copy(Path(folder, cached.name), partial)
            partial.replace(cached)
