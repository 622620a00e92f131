"""Pack the CUDA flavour and the check into `.gpu-kit/`: python -m tools.gpu_kit.pack"""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from tests.support import nvcc
from tools import series, sm120, upstream
from tools.common import PIN, ROOT, BuildError, cache_dir, fingerprint, once, run
from tools.distribution import Flavour
from tools.gpu_kit import fatbin
from tools.install import uv

KIT = ROOT / ".gpu-kit"
LIMIT_BYTES = 63 << 20
_HERE = Path(__file__).parent

# What the server imports and the machine lacks. The versions are this environment's.
_NAMES = """
annotated-types anyio apache-tvm-ffi blake3 cachetools cbor2 compressed-tensors fastapi
httpx2 jmespath jsonschema jsonschema-specifications llguidance loguru
model-hosting-container-standards msgspec openai orjson oss-harmony outlines-core
partial-json-parser prometheus-fastapi-instrumentator pybase64 pydantic pydantic-core
python-multipart pyzmq referencing rpds-py setproctitle sniffio starlette
typing-extensions typing-inspection uvicorn watchfiles xgrammar
"""
PACKAGES = _NAMES.split()
_FLASH_ATTENTION = "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"
# Upstream's other libraries stay behind.
_LIBRARIES = (
    "vllm/_C_stable_libtorch.abi3.so",
    "vllm/_moe_C_stable_libtorch.abi3.so",
    "vllm/_flashmla_C.abi3.so",
    _FLASH_ATTENTION,
)
_UNUSED_FOLDERS = ("csrc", "vllm/third_party/deep_gemm", "vllm/third_party/fmha_sm100")
_CHECK = (
    "benchmarks",
    "tests",
    "tools",
    "pyproject.toml",
    "upstream.toml",
    ":!benchmarks/recordings",
)
# A file of the kit, a text in it, and what the machine's older packages need instead.
EDITS = (
    (
        "vllm/__init__.py",
        "import vllm.env_override  # noqa: F401",
        "import vllm.env_override\nimport tools.gpu_kit.old_torch",
    ),
    # A float32 MoE gate on Hopper would import the CuTe DSL, which does not travel.
    (
        "vllm/model_executor/layers/fused_moe/router/gate_linear.py",
        "and input_size % 8 == 0",
        "and False",
    ),
    # Transformers 5.17 has another name for a model's cache.
    ("tests/support/oracle.py", " cache=cache,", " past_key_values=cache,"),
    ("tests/support/oracle.py", "output.cache", "output.past_key_values"),
)


def _archive(path: Path, lay_out: Callable[[Path], None], preset: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder))
        with tarfile.open(path, "w:xz", preset=preset) as archive:
            for entry in sorted(Path(folder).iterdir()):
                archive.add(entry, entry.name)


def _libraries() -> Path:
    """The slow part of the kit, which our own code does not change."""
    packages = [f"{name}=={version(name)}" for name in PACKAGES]

    def lay_out(site: Path) -> None:
        with zipfile.ZipFile(upstream.wheel()) as wheel:
            wheel.extractall(site, _LIBRARIES)
        filler = fatbin.filler((site / _LIBRARIES[0]).read_bytes())
        for name in _LIBRARIES:
            run("strip", site / name, failure=f"cannot strip {name}")
            rule = [fatbin.is_float16_attention] * (name == _FLASH_ATTENTION)
            (site / name).write_bytes(
                fatbin.cut((site / name).read_bytes(), filler, *rule)
            )
        uv(
            *("install", "--no-deps", "--only-binary=:all:", "--target", site),
            *("--python-version=3.12", "--python-platform=x86_64-manylinux_2_34"),
            *packages,
        )

    sources = [Path(fatbin.__file__), upstream.wheel()]
    key = fingerprint(sources, *_LIBRARIES, *packages)
    cached = cache_dir() / "gpu-kit" / key / "libraries.tar.xz"
    return once(cached, lambda folder: _archive(folder / cached.name, lay_out, 1))


def _checkout(*paths: str) -> list[Path]:
    """The files that git tracks, or would."""
    command = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    listed = run("git", *command, *paths, cwd=ROOT, failure="git cannot list the files")
    names = map(Path, listed.decode().split("\0"))
    return [name for name in names if (ROOT / name).is_file()]


def edit(path: Path, old: str, new: str) -> None:
    before, *rest = path.read_text().split(old)
    if len(rest) != 1:
        raise BuildError(f"the kit edits {old!r}, which {path} has {len(rest)} times")
    path.write_text(before + new + rest[0])


def _lay_out_code(site: Path) -> None:
    flavour = Flavour(cpu=False)
    upstream.unpack(site, binaries=False)
    for patch in series.read():
        series.apply(patch, site)
    for name in _UNUSED_FOLDERS:
        shutil.rmtree(site / name)
    for path in flavour.overlay() + _checkout(*_CHECK):
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, site / path)
    for name, old, new in EDITS:
        edit(site / name, old, new)

    with (site / "vllm/_version.py").open("a") as file:
        file.write(f"\n__version__ = version = {flavour.version!r}\n")
    # vLLM picks its platform by the installed distribution's version.
    info = site / f"vllm-{flavour.version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: vllm\nVersion: {flavour.version}\n"
    )
    # It takes torch's CUDA runtime, since the null GPU cannot replace one linked in.
    runtime = ("-cudart=none", "-l:libcudart.so.13")
    twin = nvcc.compiler("sm_90a").build(
        sm120.SOURCES / "library.cu", "-shared", *runtime
    )
    shutil.copy(twin, site / "hopper_twin.so")


def check_size(kit: Path, checkout: list[Path]) -> str:
    """The kit and the checkout travel together."""
    parts = [*kit.iterdir()], checkout
    packed, rest = (sum(path.stat().st_size for path in part) for part in parts)
    sizes = f"{packed / 2**20:.1f} MiB, and the checkout {rest / 2**20:.1f}"
    if packed + rest > LIMIT_BYTES:
        raise BuildError(f"the kit is {sizes}: over {LIMIT_BYTES >> 20} MiB together")
    return f"{kit} is {sizes}, of {LIMIT_BYTES >> 20} MiB"


def main() -> None:
    print(f"==> Packing vllm {PIN.version}: a few minutes, once", flush=True)
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    shutil.copy(_libraries(), KIT)
    _archive(KIT / "code.tar.xz", _lay_out_code, 3)
    shutil.copy(_HERE / "run", KIT)
    print("==>", check_size(KIT, [ROOT / path for path in _checkout()]))


if __name__ == "__main__":
    main()
