"""Starts Python programs by forking a process that has imported vLLM's libraries.

Those imports are most of a tiny server's start. vLLM itself is not among them, so a
program still imports it in its own order and under its own variables.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import setproctitle

_LIBRARIES = """
    torch torch._inductor.compile_fx torch._dynamo.repro.after_dynamo
    transformers.models.auto.image_processing_auto transformers.modeling_utils
    scipy.signal scipy.stats openai.types.chat fastapi aiohttp compressed_tensors
    xgrammar opentelemetry.exporter.otlp.proto.grpc.trace_exporter
"""
# These are read too early for a fork to change them. Each pair of values of the first
# two has a zygote. The rest must be this process's.
_KEYS = "TRITON_INTERPRET", "OMP_NUM_THREADS"
_EARLY = "CUDA", "HF_", "LD_", "MALLOC_", "OMP_", "PYTHON", "TORCH", "TRITON_"
_SET_CHILD_SUBREAPER = 36
_LOCK = threading.Lock()


class Forked(psutil.Process):
    """A child of this process, with the methods of `Popen` that tests use."""

    returncode = None

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        try:
            self.returncode = int(super().wait(timeout))
        except psutil.TimeoutExpired:
            raise subprocess.TimeoutExpired(str(self.pid), timeout) from None
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            super().send_signal(number)


def _preset():
    """vLLM would set these before the libraries, or the engine's process, read them."""
    from vllm.platforms.cpu_build import MALLOC_SETTINGS  # Not in the zygote itself.

    return {"TORCHINDUCTOR_COMPILE_THREADS": "1", **MALLOC_SETTINGS}


def can_start(env):
    names = {n for n in (*env, *os.environ) if n.startswith(_EARLY)}
    return all(env.get(n) == os.environ.get(n) for n in names - {*_KEYS, "PYTHONPATH"})


@functools.cache
def _zygote(*variables):
    env = {name: value for name, value in os.environ.items() if name not in _KEYS}
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=env | _preset() | dict(variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(process.kill)
    return process


def start(args, env, cwd, log):
    """Start `python *args`, a script or `-m MODULE`, in a session of its own."""
    assert can_start(env)
    order = json.dumps([args, env | _preset(), cwd, log], default=str)
    Path(log).write_bytes(b"")
    prctl = ctypes.CDLL(None).prctl
    with _LOCK:
        zygote = _zygote(*((name, env[name]) for name in _KEYS if name in env))
        # The program is orphaned at once, and this process adopts it.
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            print(order, file=zygote.stdin, flush=True)
            return Forked(int(zygote.stdout.readline()))
        finally:
            prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def run(*args, env=None, cwd=Path(__file__).parents[2]):
    """The output of `python *args`, which must succeed. `env` adds variables."""
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = start(args, env, cwd, log.name)
        try:
            process.wait(1200)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output = log.read()
    assert process.returncode == 0, output[-20_000:]
    return output


def run_interpreted(*test_files):
    """In a new process, since Triton reads the variable as it is imported."""
    run("-m", "pytest", "-q", *test_files, env={"TRITON_INTERPRET": "1"})


def _await_an_order():
    """Returns in each new process, and exits in the zygote when its input ends."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        # It finds the title's place only while the variables are as they came.
        setproctitle.getproctitle()
        for name in _LIBRARIES.split():
            importlib.import_module(name)
        gc.freeze()
        for line in sys.stdin:
            reading, writing = os.pipe()
            if not (parent := os.fork()):
                if os.fork():
                    os._exit(0)
                os.setsid()
                os.write(writing, str(os.getpid()).encode())
                os.close(reading)
                os.close(writing)
                return json.loads(line)
            os.close(writing)
            os.waitpid(parent, 0)
            with os.fdopen(reading) as pid:
                print(pid.read(), file=replies, flush=True)
    os._exit(0)


def _python_path():
    return [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]


def _become(args, env, cwd, log):
    with open(os.devnull) as nothing, open(log, "a") as output:
        for file, number in (nothing, 0), (output, 1), (output, 2):
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    standard = [path for path in sys.path if path not in _python_path()]
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    is_module = args[0] == "-m"
    first = cwd if is_module else os.path.dirname(args[0])
    sys.path[:] = first, *_python_path(), *standard
    sys.argv = args[is_module:]
    if is_module:
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_await_an_order())
