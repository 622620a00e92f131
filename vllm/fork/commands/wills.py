"""Clean up after a command that is killed outright, and so can run no code itself.

A shell in a session of its own waits on a pipe that only the command holds. The kernel
closes that pipe however the command ends.
"""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

_WAIT = 'read -r line; exec "$@"'


@contextmanager
def if_killed(
    command: Sequence[str], env: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Run `command` if this process dies inside the block."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WAIT, "sh", *command],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as waiter:
        try:
            yield
        finally:
            waiter.kill()
