"""Spares the tests' processes some work that changes no result.

`tests/conftest.py` puts this folder on PYTHONPATH, so Python runs this as it starts.
"""

import dataclasses
import gc
import multiprocessing
import os
import runpy
from multiprocessing.process import BaseProcess

# At the default of 700, collections take a seventh of the time to import vLLM.
gc.set_threshold(50_000)

# Python keeps frames in chunks of 16 KiB, and maps a new one at each call that crosses
# a chunk's end. One oversized frame at the bottom gets a chunk with room for all above.
for _start in runpy._run_code, BaseProcess._bootstrap:
    _start.__code__ = _start.__code__.replace(co_stacksize=70_000)


def _quicken_the_interpreter():
    from triton.runtime import interpreter

    # It computes this check of each integer sum, and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches its whole language again at each call from a kernel to a function.
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _get_context(method=None, *, real=multiprocessing.get_context):
    """On a CPU, upstream insists on spawning, and each process imports vLLM again."""
    return real("fork" if os.environ.get("TESTS_FORK") == "1" else method)


multiprocessing.get_context = _get_context
if os.environ.get("TRITON_INTERPRET") == "1":
    _quicken_the_interpreter()
