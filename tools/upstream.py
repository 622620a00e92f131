"""Fetch the pinned upstream files, check them, and unpack them."""

import os
import platform
import shutil
import sys
import tarfile
import tempfile
import zipfile
from email import message_from_bytes
from email.message import Message
from importlib.util import find_spec
from pathlib import Path

from tools import indexes
from tools.common import PIN, BuildError, cache_dir, run, sha256

_PURE_WHEEL = "-none-any.whl"


def _download(project: str, version: str, suffix: str, folder: Path) -> Path:
    if suffix == _PURE_WHEEL and not find_spec("unearth"):
        # The SM120 benchmark runs outside the build's environment, which has `unearth`.
        run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder),
            *("--only-binary=:all:", f"{project}=={version}"),
            f"--timeout={indexes.SILENT_SECONDS}",
            failure=f"cannot download {project} {version}",
        )
        return next(folder.iterdir())
    import unearth

    main = indexes.main_index()
    finder = unearth.PackageFinder(
        index_urls=[main] if main else [], ignore_compatibility=True
    )
    for url in indexes.extra_indexes():
        finder.add_index_url(url)
    for url in indexes.find_links():
        finder.add_find_links(url)
    finder.session.timeout = indexes.SILENT_SECONDS  # type: ignore[attr-defined]
    try:
        for package in finder.find_all_packages(project, allow_yanked=True):
            if package.version == version and package.link.filename.endswith(suffix):
                return finder.download(package.link, folder, hashes={})
    except Exception as error:
        raise BuildError(f"cannot download {project} {version}: {error}") from None
    raise BuildError(f"your package index has no {project} {version} file *{suffix}")


def _check(path: Path, expected: str, origin: str) -> None:
    if (found := sha256(path)) != expected:
        raise BuildError(
            f"wrong SHA-256 for {origin}: upstream.toml pins {expected}, "
            f"the file has {found}"
        )


def _fetch(
    kind: str, suffix: str, project: str = "vllm", version: str = PIN.version
) -> Path:
    name = f"{project}-{version}-{kind}{Path(suffix).suffix}"
    cached = cache_dir() / "downloads" / name
    if cached.exists():
        _check(cached, PIN.sha256[kind], f"{cached} (delete it to download it again)")
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        download = _download(project, version, suffix, Path(folder))
        _check(download, PIN.sha256[kind], f"{download.name} from your package index")
        # A local index hands over its own file, which must stay where it is.
        Path(shutil.copy(download, Path(folder, "checked"))).replace(cached)
    return cached


def sdist() -> Path:
    return _fetch("sdist", ".tar.gz")


def cutlass() -> Path:
    return _fetch("cutlass", _PURE_WHEEL, "nvidia-cutlass", PIN.cutlass)


def wheel() -> Path:
    """The base wheel: the user's own if they name one, else the pinned one."""
    if supplied := os.environ.get("POC_BASE_WHEEL"):
        path = Path(supplied)
        if not zipfile.is_zipfile(path):
            raise BuildError(f"POC_BASE_WHEEL: {path.resolve()} is not a wheel")
        found = metadata(path)
        if (found["Name"], found["Version"].partition("+")[0]) != ("vllm", PIN.version):
            raise BuildError(
                f"POC_BASE_WHEEL is {found['Name']} {found['Version']}, "
                f"but the patches are for vllm {PIN.version}"
            )
        return path
    machine = platform.machine()
    if platform.system() != "Linux" or machine not in PIN.sha256:
        raise BuildError(f"upstream has no wheel for {platform.system()} on {machine}")
    return _fetch(machine, f"_{machine}.whl")


def dist_info(base: Path, name: str) -> bytes:
    with zipfile.ZipFile(base) as archive:
        for member in archive.namelist():
            if member.endswith(f".dist-info/{name}"):
                return archive.read(member)
    raise BuildError(f"{base} is not a wheel: it has no {name}")


def metadata(base: Path) -> Message:
    return message_from_bytes(dist_info(base, "METADATA"))


def requirements(name: str) -> list[str]:
    """The requirement lines of a file in the sdist's `requirements/`."""
    with tarfile.open(sdist()) as archive:
        file = archive.extractfile(f"vllm-{PIN.version}/requirements/{name}")
        assert file is not None
        lines = [
            line.partition("#")[0].strip() for line in file.read().decode().split("\n")
        ]
    return [line for line in lines if line and not line.startswith("-")]


def unpack(tree: Path, binaries: bool) -> None:
    """Lay out what the series applies to: the wheel's `vllm/`, the sdist's `csrc/`."""
    with zipfile.ZipFile(wheel()) as zipped:
        for entry in zipped.infolist():
            is_binary = entry.filename.endswith((".so", "/vllm-rs"))
            if ".dist-info/" not in entry.filename and (binaries or not is_binary):
                path = Path(zipped.extract(entry, tree))
                if entry.external_attr >> 16 & 0o100:  # zipfile drops the mode.
                    path.chmod(0o755)
    with tarfile.open(sdist()) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            if name.startswith("csrc/") and (file := archive.extractfile(member)):
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(file.read())
