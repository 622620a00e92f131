import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tests.support.server import INTERPRETED, ONE_PROCESS


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, INTERPRETED | ONE_PROCESS], ids=["cpu", "gpu"])
def test_the_offline_llm_and_its_core_are_guarded(wide_model, env):
    env = env | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.guards.offline", wide_model],
        cwd=ROOT,
        env=os.environ | env | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
