"""Run the packed kit on the null GPU, with only the offline machine's packages.

python -m tools.gpu_kit.rehearse PYTHON [options of the check]
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.nullgpu.card import Card
from tools.common import ROOT, BuildError, cache_dir, run
from tools.gpu_kit.pack import KIT
from tools.install import uv

ENVIRONMENT = ROOT / ".venv-kit"
_PYTHON_VERSION = "3.12"


def _install(python: str) -> None:
    failure = f"the rehearsal needs Python {_PYTHON_VERSION}, named by KIT_PYTHON"
    found = run(python, "--version", failure=failure).decode().strip()
    if not found.startswith(f"Python {_PYTHON_VERSION}."):
        raise BuildError(f"{failure}, and {python} is {found}")
    run(python, "-m", "venv", "--without-pip", ENVIRONMENT, failure=failure)
    packages = Path(__file__).with_name("machine.txt")
    uv("sync", "-p", ENVIRONMENT / "bin/python", packages)


def main(python: str, *options: str) -> int:
    print(f"==> Installing the offline machine's packages in {ENVIRONMENT}", flush=True)
    _install(python)
    card, caches = Card(), cache_dir() / "nullgpu/kit"
    env = os.environ | card.env
    env |= {
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.defpath}",
        # A card must never find what was tuned here, and every cache is in the home.
        "HOME": str(caches),
        "XDG_CACHE_HOME": str(caches),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
    }
    command = ["sh", str(KIT / "run"), "--patience=30", *options]
    return subprocess.run(command, env=env).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
