"""The last resort, for a process that will not end."""

import subprocess
import sys

import psutil

from tests.support.receiver import wait_until

STUCK = """
import subprocess, time
from vllm.fork import shutdown
print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL).pid, flush=True)
shutdown._kill_after(0.1)
time.sleep(600)
"""


def test_a_stuck_server_is_killed_with_its_children():
    done = subprocess.run(
        [sys.executable, "-c", STUCK], stdout=subprocess.PIPE, text=True, timeout=300
    )
    assert done.returncode == 1
    [child] = [int(line) for line in done.stdout.splitlines() if line.isdigit()]
    wait_until(
        lambda: (
            not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"
        )
    )
