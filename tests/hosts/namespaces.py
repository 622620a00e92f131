"""Hosts on a switch of their own, with no route to anywhere else.

A host has its own address, name, processes, shared memory and temporary folder, so its
ranks can reach the other's only over the network. The calling thread moves to the
switch, and with it the threads and processes that it starts.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

SWITCH = "192.0.2.254"
_NETWORK = 0x40000000  # CLONE_NEWNET
_OTHERS = ["--mount", "--uts", "--ipc", "--pid"]
# It ends when its input does, so no host outlives the test's process.
_BOOT = 'mount -t tmpfs tmpfs /dev/shm && hostname "$0" && echo up && read -r line'
_LIBC = ctypes.CDLL(None, use_errno=True)


def _skip(cause):
    pytest.skip(f"cannot make namespaces: {cause}; see `make test-hosts`")


def _ip(*words, inside=()):
    done = subprocess.run([*inside, "ip", *words], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip())


class Host:
    def __init__(self, number, stack):
        self.address, self._cable = f"192.0.2.{number}", f"cable{number}"
        command = ["unshare", "--net", *_OTHERS, "--kill-child", "--mount-proc"]
        command += ["sh", "-c", _BOOT, f"host{number}"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holder = stack.enter_context(subprocess.Popen(command, **pipes))
        if not self._holder.stdout.readline():
            raise OSError(self._holder.stderr.read().decode().strip())
        [init] = psutil.Process(self._holder.pid).children()
        self.enter = [shutil.which("nsenter"), f"--target={init.pid}", "--net"]
        self.enter += _OTHERS
        """Put before a command, to run it on this host."""
        self.env = {
            "VLLM_HOST_IP": self.address,
            "GLOO_SOCKET_IFNAME": "eth0",
            "TMPDIR": "/dev/shm",
            "XDG_STATE_HOME": "/dev/shm",
        }
        peer = "peer", "name", "eth0", "netns", str(init.pid)
        _ip("link", "add", "name", self._cable, "type", "veth", *peer)
        _ip("link", "set", "dev", self._cable, "master", "switch", "up")
        _ip("address", "add", f"{self.address}/24", "dev", "eth0", inside=self.enter)
        for device in "lo", "eth0":
            _ip("link", "set", "dev", device, "up", inside=self.enter)

    def kill(self):
        """Its processes die, and their peers are told that the connections are shut."""
        self._holder.kill()

    def cut_off(self):
        """Its processes live on, and no peer is told anything."""
        _ip("link", "set", "dev", self._cable, "nomaster")


@contextmanager
def hosts(count):
    if missing := [p for p in ("ip", "unshare", "nsenter") if not shutil.which(p)]:
        _skip(f"{missing[0]} is not installed")
    with open("/proc/thread-self/ns/net") as home, ExitStack() as stack:
        # The first call shows that the thread will be let back.
        if _LIBC.setns(home.fileno(), _NETWORK) or _LIBC.unshare(_NETWORK):
            _skip(os.strerror(ctypes.get_errno()))
        stack.callback(_LIBC.setns, home.fileno(), _NETWORK)
        try:
            _ip("link", "add", "name", "switch", "type", "bridge")
            _ip("address", "add", f"{SWITCH}/24", "dev", "switch")
            for device in "lo", "switch":
                _ip("link", "set", "dev", device, "up")
            found = [Host(number + 1, stack) for number in range(count)]
        except OSError as error:
            _skip(error)
        yield found
