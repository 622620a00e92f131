"""`make install`: the fork in a virtual environment, with our files linked in.

An editable install cannot work, because Python would import the checkout's own `vllm/`
folder, which lacks upstream's files, in its place. So the wheel is installed, and each
of our files is then replaced by a link. Folders are never linked: uninstalling would
delete the checkout's files.
"""

import compileall
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from tools import indexes
from tools.common import ROOT, BuildError, fingerprint, run
from tools.distribution import Flavour, note_commit


def _say(message: str) -> None:
    print(f"==> {message}", flush=True)


def uv(*args: str | Path, **defaults: str) -> None:
    """Run `uv pip` on the index that pip would use. The user's variables win."""
    env = {"UV_HTTP_TIMEOUT": str(indexes.SILENT_SECONDS), **defaults, **os.environ}
    if index := indexes.main_index():
        env["UV_DEFAULT_INDEX"] = index
    command = (sys.executable, "-m", "uv", "pip", *args)
    run(*command, env=env, failure="uv cannot install the packages")


def _uv_install(*args: str | Path) -> None:
    # Without bytecode, each of a server's processes takes twice as long to start.
    uv("install", "-p", sys.executable, *args, UV_COMPILE_BYTECODE="1")


def _install(flavour: Flavour) -> None:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    run(sys.executable, "-m", "pip", "install", "uv", failure="pip cannot install uv")
    _uv_install(*pyproject["build-system"]["requires"])
    _say(f"Fetching upstream and the dependencies of vllm {flavour.version}")
    requirements = flavour.requirements() + flavour.build_requirements()
    _uv_install("-r", ROOT / "requirements-dev.txt", *requirements)
    if flavour.build_requirements():
        _say("Compiling the kernels: a few minutes, once")
    # Built here and not under uv, so that a failure is one message, not a build log.
    dist = Path(sys.prefix, "dist")
    for old in dist.glob("*.whl"):
        old.unlink()
    build = [
        sys.executable,
        "-W",
        "ignore",
        "setup.py",
        "-q",
        "bdist_wheel",
        "-d",
        str(dist),
    ]
    # Setuptools would warn that it writes no bytecode, which no wheel holds anyway.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    if subprocess.run(build, cwd=ROOT, env=env).returncode:
        sys.exit(1)
    _say("Installing the wheel")
    _uv_install("--no-deps", "--reinstall", *dist.glob("*.whl"))


def _link(flavour: Flavour) -> None:
    site = Path(sysconfig.get_path("platlib"))
    for path in (site / "vllm").rglob("*.py"):
        if path.is_symlink() and not path.exists():
            path.unlink()
    for path in flavour.overlay():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).unlink(missing_ok=True)
        (site / path).symlink_to(ROOT / path)
        # The wheel's bytecode is stale for the link, which has another time stamp.
        compileall.compile_file(site / path, quiet=2)
    if not flavour.stock:
        note_commit(site / "vllm")


def _build_inputs() -> list[Path]:
    names = ["setup.py", "pyproject.toml", "upstream.toml", "CMakeLists.txt"]
    globs = [*names, "requirements-dev.txt", "tools/*.py", "patches/*", "csrc/**/*.*"]
    paths = (path for pattern in globs for path in ROOT.glob(pattern))
    unrelated = ("circles", "patches", "pins", "pinned")
    return [path for path in paths if path.stem not in unrelated]


def main(environment: Path) -> None:
    flavour = Flavour.from_env()
    python = environment / "bin/python"
    if Path(sys.prefix).resolve() != environment:
        if not (environment / "bin/pip").exists():
            _say(f"Creating {environment}")
            try:
                venv.create(environment, symlinks=True, with_pip=True)
            except subprocess.CalledProcessError:
                raise BuildError(
                    "Python's venv module is incomplete: install python3-venv"
                ) from None
        os.execv(python, (python, "-m", "tools.install", environment))

    stamp = environment / "installed"
    base = os.environ.get("POC_BASE_WHEEL", "")
    key = fingerprint(_build_inputs(), flavour.version, base)
    program = environment / "bin/vllm"
    if not (program.exists() and stamp.exists() and stamp.read_text() == key):
        _install(flavour)
        stamp.write_text(key)
    _link(flavour)
    _say(f"vllm {flavour.version} is at {program}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
