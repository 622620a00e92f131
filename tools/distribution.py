"""What the wheel holds: its flavour (CPU or CUDA), metadata and files."""

import configparser
import contextlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tools import native, series, sm120, upstream
from tools.common import PIN, ROOT, BuildError

# We always need these, which upstream lists only as extras, or not at all.
_OUR_REQUIREMENTS = ["scipy", "matplotlib", "orjson"]
_BUILD_TOOLS = ("cmake>=3.26", "ninja")
# The `cpu-*` patches call into these files, so the stock baseline has them too.
_BASELINE_OVERLAY = "platforms/cpu_*.py"


def _has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def _base_is_cpu_build() -> bool:
    return bool(os.environ.get("POC_BASE_WHEEL")) and (
        "cpu" in upstream.metadata(upstream.wheel())["Version"]
    )


@dataclass(frozen=True)
class Flavour:
    cpu: bool
    stock: bool = False
    """Apply only the `cpu-*` patches, as a baseline to compare the fork with."""

    @classmethod
    def from_env(cls) -> "Flavour":
        guess = "cuda" if _has_nvidia_gpu() and not _base_is_cpu_build() else "cpu"
        device = os.environ.get("VLLM_TARGET_DEVICE") or guess
        if device not in ("cpu", "cuda"):
            raise BuildError(f"VLLM_TARGET_DEVICE must be cpu or cuda, not {device!r}")
        if device == "cuda" and _base_is_cpu_build():
            raise BuildError(
                "POC_BASE_WHEEL is a CPU wheel; the CUDA flavour needs CUDA's"
            )
        if device == "cpu":
            if platform.machine() != "x86_64":
                raise BuildError(
                    f"the CPU flavour needs x86_64, not {platform.machine()}"
                )
            native.compiler()
        return cls(device == "cpu", os.environ.get("POC_BUILD_STOCK") == "1")

    @property
    def version(self) -> str:
        label = "stock" if self.stock else f"poc.{PIN.revision}"
        return f"{PIN.version}+{label}{'.cpu' if self.cpu else ''}"

    @property
    def keeps_binaries(self) -> bool:
        return not self.cpu or _base_is_cpu_build()

    @property
    def wants_sm120(self) -> bool:
        return not (self.cpu or self.stock)

    def libraries(self) -> list[native.Library]:
        theirs = [] if self.keeps_binaries else [native.upstream_cpu()]
        return theirs + ([native.poc_cpu()] if self.cpu and not self.stock else [])

    def build_requirements(self) -> list[str]:
        """Torch is several gigabytes, so ask for it only if something must compile."""
        if not all(library.cached.exists() for library in self.libraries()):
            return [*_BUILD_TOOLS, f"torch=={PIN.torch}"]
        with contextlib.suppress(sm120.NoCompiler):
            if self.wants_sm120 and not sm120.Compiler.find().library.exists():
                return [*_BUILD_TOOLS]
        return []

    def requirements(self) -> list[str]:
        if self.keeps_binaries:
            return _base_requirements()[""] + _OUR_REQUIREMENTS
        # Upstream's cpu.txt names builds that PyPI lacks; any build of torch serves.
        wanted = ("numba", "torchvision", "torchcodec")
        lines = [r for r in upstream.requirements("cpu.txt") if r.startswith(wanted)]
        lines += [f"torch=={PIN.torch}", *_OUR_REQUIREMENTS]
        return upstream.requirements("common.txt") + lines

    def overlay(self) -> list[Path]:
        """Our own files, relative to the repository and to site-packages alike."""
        return sorted(
            path.relative_to(ROOT)
            for path in (ROOT / "vllm").glob(
                _BASELINE_OVERLAY if self.stock else "**/*"
            )
            if path.is_file() and "__pycache__" not in path.parts
        )

    def assemble(self, destination: Path) -> None:
        """Write the finished `vllm` package into `destination`."""
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder)
            upstream.unpack(tree, self.keeps_binaries)
            for patch in series.read():
                if patch.is_baseline or not self.stock:
                    series.apply(patch, tree)
            for path in self.overlay():
                if (tree / path).exists():
                    raise BuildError(
                        f"{path} would replace upstream's file: use a patch"
                    )
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / path, tree / path)
            native.build(self.libraries(), tree)
            for library in self.libraries():
                shutil.copy(library.cached, tree / "vllm")
            if self.wants_sm120:
                add_sm120_kernels(tree / "vllm")
            with (tree / "vllm/_version.py").open("a") as file:
                file.write(f"\n__version__ = version = {self.version!r}\n")
            if not self.stock:
                note_commit(tree / "vllm")
            shutil.rmtree(tree / "csrc")
            shutil.copytree(tree, destination, dirs_exist_ok=True)


def note_commit(package: Path) -> None:
    """The server's metrics name it. Many commits share one version."""
    commit = os.environ.get("POC_BUILD_COMMIT", "")
    # Without its own repository, git would describe one that the folder lies in.
    if not commit and (ROOT / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        commit = found.stdout.strip()
    (package / "fork/COMMIT").write_text(commit or "unknown")


def add_sm120_kernels(package: Path) -> None:
    """The kernels are optional: a machine that cannot build them still gets a wheel."""
    try:
        compiler = sm120.Compiler.find()
    except sm120.NoCompiler as error:
        print(
            "warning: building without the SM120 kernels, which need nvcc 12.9 or "
            f"newer: {str(error).removeprefix('error: ')}",
            file=sys.stderr,
        )
    else:
        shutil.copy(compiler.build_library(), package)


def _base_requirements() -> dict[str, list[str]]:
    """The base wheel's requirements by extra; "" holds the unconditional ones."""
    metadata = upstream.metadata(upstream.wheel())
    names = ["", *metadata.get_all("Provides-Extra", [])]
    by_extra: dict[str, list[str]] = {name: [] for name in names}
    for line in metadata.get_all("Requires-Dist", []):
        requirement, _, extra = line.partition("extra == ")
        requirement = requirement.removesuffix(" and ").removesuffix("; ")
        by_extra[extra.strip('"')].append(requirement)
    return by_extra


def extras() -> dict[str, list[str]]:
    return {extra: lines for extra, lines in _base_requirements().items() if extra}


def entry_points() -> dict[str, list[str]]:
    config = configparser.RawConfigParser()
    config.read_string(
        upstream.dist_info(upstream.wheel(), "entry_points.txt").decode()
    )
    return {
        group: [f"{name} = {target}" for name, target in config.items(group)]
        for group in config.sections()
    }
