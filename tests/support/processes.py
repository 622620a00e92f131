"""Faults of a command's surroundings: a disk that fills, and a process that is gone."""

import resource
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def files_limited_to(num_bytes):
    """A write past this size fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
