"""Start `vllm serve` from an install, and afterwards stop it with its workers."""

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm.fork import servers
from vllm.parity.client import Engine
from vllm.parity.errors import ParityError

_LOG_LINES = 15
# These would turn on features that the other side lacks.
_FORK_VARIABLES = ("VLLM_POC_PROFILE", "VLLM_ENABLE_POC")
# The probe looks at files, since a version can be overridden, and imports nothing slow.
_PROBE = """
import importlib.util, os
spec = importlib.util.find_spec("vllm")
root = spec and spec.origin and os.path.dirname(spec.origin)
print("none" if not root else "fork" if os.path.isdir(root + "/parity") else "plain")
"""


def _environment(python: Path) -> dict[str, str]:
    env = {
        key: value for key, value in os.environ.items() if key not in _FORK_VARIABLES
    }
    # Torch's compiler needs the install's programs, such as ninja.
    env["PATH"] = f"{python.absolute().parent}{os.pathsep}{env.get('PATH', os.defpath)}"
    # A `vllm` folder in the working directory must not shadow the installed one.
    env["PYTHONSAFEPATH"] = "1"
    return env


def holds_fork(python: Path) -> bool:
    try:
        found = subprocess.run(
            [python, "-c", _PROBE],
            env=_environment(python),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        ).stdout.split()[-1:]
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ParityError(
            f"cannot run the reference: {error}. `make stock` builds one; or give "
            "--reference-python or --reference-url"
        ) from None
    if found not in ([b"fork"], [b"plain"]):
        raise ParityError(f"{python} is not a Python that has vLLM installed")
    return found == [b"fork"]


def _wait_until_up(engine: Engine, process: subprocess.Popen, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None:
        with suppress(ParityError):
            engine.call("/version")
            return
        if time.monotonic() > deadline:
            raise ParityError(f"the {engine.name} did not start within --timeout")
        time.sleep(0.5)
    raise ParityError(f"the {engine.name} exited with {process.returncode} at start-up")


@contextmanager
def serving(
    name: str, python: Path, model: str, flags: Sequence[str], timeout: float
) -> Iterator[Engine]:
    port, api_key = servers.free_port(), secrets.token_hex()
    engine = Engine(name, f"http://127.0.0.1:{port}", api_key, timeout, is_ours=True)
    command = [str(python), "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env = _environment(python) | {"VLLM_API_KEY": api_key}
    handle, path = tempfile.mkstemp(prefix=f"vllm-parity-{name}-", suffix=".log")
    log = Path(path)
    keep_log = is_up = False
    try:
        with open(handle, "wb") as file, servers.running(command, env, file) as process:
            _wait_until_up(engine, process, timeout)
            is_up = True
            yield engine
    except ParityError as error:
        keep_log = True
        tail = [] if is_up else log.read_text(errors="replace").splitlines()
        lines = [str(error), *tail[-_LOG_LINES:], f"Its log is {log}"]
        raise ParityError("\n".join(lines)) from None
    finally:
        if not keep_log:
            log.unlink()
