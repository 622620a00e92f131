"""A real `vllm serve` on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

import requests

from tests.support import zygote
from tests.support.client import Client
from tests.support.data import ROOT
from tests.support.receiver import wait_until
from vllm.fork.commands.launch import free_port, tied

# Quick to start, and small enough that chat and PoC must compete. Later flags win.
SMALL = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=1024",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=512",
    "--kv-cache-memory-bytes=128M",
]
UNCHECKED = {"POC_SELF_CHECK": "off"}
# The self-check takes a minute under the interpreter.
INTERPRETED = {"TRITON_INTERPRET": "1"} | UNCHECKED
# Opens `Server.rpc`, and lets workers load classes from this checkout.
_PATHS = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
INSPECTED = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.pathsep.join(_PATHS)}
# The worker runs in the engine core's process, which saves a third of the start.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# Its processes are forked, and so need not import vLLM again. A server that comes from
# the zygote has this by default.
FORKED = {"TESTS_FORK": "1"}
# They are spawned, as a host's are, and so share no state that vLLM does not send them.
SPAWNED = {"TESTS_FORK": "0"}
# Python reads this as it starts, so such a server does not come from the zygote.
LOGS_IMPORTS = FORKED | {"PYTHONPROFILEIMPORTTIME": "1"}
# Upstream would bind each rank to cores of its own, and two are too few for that.
SHARED_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# For replicas. Being set lets them share a NUMA node; being 0 leaves threads unbound.
SHARED_NODE = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
# Benchmarks, and checks on a card, start their servers as a host does.
_IS_CPU_TEST = "PYTEST_VERSION" in os.environ and version("vllm").endswith(".cpu")


class ServerExited(Exception):
    pass


class Server(Client):
    start_seconds = 600

    def __init__(
        self,
        model,
        *args,
        env=None,
        api_key=None,
        command=None,
        bin_dir=None,
        shared_cores=True,
        host="127.0.0.1",
    ):
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}", model, api_key)
        is_ours = bin_dir is None
        bin_dir = Path(bin_dir or Path(sys.executable).parent)
        program, *rest = command or ["vllm", "serve", model, *SMALL]
        self._command = [
            bin_dir / program,
            *rest,
            *([f"--host={host}"] if host else []),
            f"--port={port}",
            *args,
        ]
        if api_key:
            self._command.append(f"--api-key={api_key}")
        self._folder = tempfile.TemporaryDirectory()
        self._env = os.environ | {
            "XDG_STATE_HOME": self._folder.name,
            "PATH": f"{bin_dir}{os.pathsep}{os.environ['PATH']}",
            "VLLM_LOG_STATS_INTERVAL": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            **(SHARED_CORES if shared_cores else {}),
            **(env or {}),
        }
        self.log_path = Path(self._folder.name, "log")
        self._uses_zygote = (
            _IS_CPU_TEST
            and is_ours
            and program in ("vllm", "python")
            and zygote.can_start(self._env)
        )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def rpc(self, method, *args):
        return self.ok("/collective_rpc", {"method": method, "args": args})["results"][
            0
        ]

    def _is_up(self):
        if self.process.poll() is not None:
            raise ServerExited(self.log)
        with suppress(requests.RequestException):
            return requests.get(f"{self.url}/health", timeout=1).ok

    def _start(self):
        if self._uses_zygote:
            args = self._command[self._command[0].name == "python" :]
            env = FORKED | self._env
            return zygote.start(args, env, self._folder.name, self.log_path)
        with self.log_path.open("w") as log:
            return subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self._folder.name,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        self.process = self._start()
        self._tie = ExitStack()
        self._tie.enter_context(tied(self.process))
        try:
            wait_until(self._is_up, timeout=self.start_seconds)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, error_type=None, *args):
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._tie.close()
        if error_type or "Traceback" in self.log:
            print(self.log[-20_000:])
        self._folder.cleanup()
