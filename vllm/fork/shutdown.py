"""Exit within 20 s of SIGINT or SIGTERM, after which the node manager kills a server.

Upstream stops the engine, and then waits without limit for every open request, though
some can no longer end: they await a reply of the engine, or a client that has stalled.
"""

import asyncio
import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil

from vllm.fork.access import Access, State
from vllm.logger import init_logger
from vllm.v1.engine.exceptions import EngineDeadError

if TYPE_CHECKING:
    import uvicorn

    from vllm.v1.engine.async_llm import AsyncLLM

logger = init_logger(__name__)

CLIENT_SECONDS = 3
"""How long clients may take to finish once the engine has stopped."""
EXIT_SECONDS = 18
"""After this, and after any --shutdown-timeout, whatever still runs is killed."""


def _fail_waiters(engine: "AsyncLLM") -> None:
    engine.output_processor.propagate_error(EngineDeadError())
    core: Any = engine.engine_core
    for reply in core.utility_results.values():
        if not reply.done():
            reply.set_exception(EngineDeadError())


def _kill(known: list[psutil.Process]) -> None:
    logger.error("The server did not stop in time, so it is killed with its workers.")
    for process in {*known, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            process.kill()
    os._exit(1)


def _kill_after(seconds: float) -> None:
    # The workers are listed now, because one whose parent exits first is then no longer
    # our descendant.
    known = psutil.Process().children(recursive=True)
    timer = threading.Timer(seconds, _kill, [known])
    timer.daemon = True
    timer.start()


def watch(server: "uvicorn.Server", engine: Any, signalled: asyncio.Event) -> None:
    """`engine` is None on a server that only renders."""
    server.config.timeout_graceful_shutdown = CLIENT_SECONDS
    if engine is not None:
        # The handler ends when the engine does, and may be cancelled before it has
        # failed the waiting requests.
        engine.output_handler.add_done_callback(lambda _: _fail_waiters(engine))

    async def on_signal() -> None:
        await signalled.wait()
        if engine is None:
            return _kill_after(EXIT_SECONDS)
        Access.of(engine).set(State.STOPPING, True)
        _kill_after(EXIT_SECONDS + engine.vllm_config.shutdown_timeout)

    # `signalled` refers to the waiting task, so the task is not garbage collected.
    asyncio.create_task(on_signal())  # noqa: RUF006
