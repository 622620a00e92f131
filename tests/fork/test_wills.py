"""What a command starts does not outlive it."""

import subprocess
import sys

import psutil

from tests.support.processes import is_alive
from tests.support.receiver import wait_until
from vllm.fork.commands.wills import if_killed

# Its worker ignores SIGTERM, as one that is busy in a kernel does.
SERVER = "(trap '' TERM; echo up; exec sleep 600) & wait"
COMMAND = f"""
import os, sys
from vllm.fork.commands.launch import running
with running(["/bin/sh", "-c", {SERVER!r}], os.environ, sys.stdout):
    print("tied", flush=True)
    sys.stdin.read()
"""


def test_a_server_and_its_workers_die_with_a_command_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", COMMAND], **pipes) as command:
        lines = (line.strip() for line in command.stdout)
        started = (line for line in lines if line in ("up", "tied"))
        assert {next(started), next(started)} == {"up", "tied"}
        children = psutil.Process(command.pid).children(recursive=True)
        command.kill()
    assert len(children) == 3  # The server, its worker and the will.
    try:
        wait_until(lambda: not any(map(is_alive, children)))
    finally:
        for child in filter(is_alive, children):
            child.kill()


def test_a_command_that_ends_by_itself_leaves_no_will(tmp_path):
    before = set(psutil.Process().children())
    with if_killed(["touch", str(tmp_path / "ran")]):
        [will] = set(psutil.Process().children()) - before
    assert not is_alive(will)
    assert not (tmp_path / "ran").exists()
