"""Tell a plain install of vLLM from the fork, and serve a model from either."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vllm.fork.commands import launch
from vllm.fork.commands.client import Client
from vllm.fork.commands.report import CommandError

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
        raise CommandError(
            f"cannot run the reference: {error}. `make stock` builds one; or give "
            "--reference-python or --reference-url"
        ) from None
    if found not in ([b"fork"], [b"plain"]):
        raise CommandError(f"{python} is not a Python that has vLLM installed")
    return found == [b"fork"]


@contextmanager
def serving(
    name: str, python: Path, model: str, flags: Sequence[str], timeout: float
) -> Iterator[Client]:
    """The server's log is kept only after an error."""
    command = [str(python), "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    handle, path = tempfile.mkstemp(prefix=f"vllm-parity-{name}-", suffix=".log")
    os.close(handle)
    log = Path(path)
    keep_log = is_up = False
    try:
        with launch.serving(command, _environment(python), log) as server:
            asyncio.run(server.wait_until_up(timeout, "--timeout"))
            is_up = True
            yield Client(server.url, server.api_key, f"the {name}")
    except CommandError as error:
        keep_log = True
        message = str(error) if is_up else f"the {name} {error}"
        tail = [] if is_up else log.read_text(errors="replace").splitlines()
        raise CommandError(
            message, [*tail[-_LOG_LINES:], f"Its log is {log}"]
        ) from None
    finally:
        if not keep_log:
            log.unlink()
