import fcntl
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.data import ROOT
from tools.common import cache_dir

DEPLOY = ROOT / "deploy"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@pytest.fixture(scope="session")
def prometheus_bin():
    """The folder of `prometheus` and `promtool`: the machine's, or else Debian's.

    The packages are only unpacked, since installing them would start a service.
    """
    if (found := shutil.which("promtool")) and shutil.which("prometheus"):
        return Path(found).parent
    folder = cache_dir() / "prometheus"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "unpacked").open("a") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        if not (folder / "unpacked").read_text():
            # Newer releases of Debian have a package for each.
            run("apt-get", "download", "^prom(etheus|tool)$", cwd=folder)
            for package in folder.glob("*.deb"):
                run("dpkg-deb", "--extract", package, folder)
                marker.write(f"{package.name}\n")
    return folder / "usr/bin"
