"""The API server's engine, as a `Switcher` needs it.

The switcher runs in a thread, which also keeps its hashing and its disk off the event
loop. The engine is never paused here, so a caller's own pause stays as it is. New
requests wait in `Access.admit`, and the running ones finish.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from vllm.fork.access import Access, State, Use
from vllm.perturb.errors import Failure, Refusal
from vllm.perturb.state import Recipe
from vllm.perturb.switcher import Report, Switcher

T = TypeVar("T")

_DRAIN_POLL_SECONDS = 0.005


class ServedEngine:
    switcher: Switcher

    def __init__(self, client: Any) -> None:
        self._client = client
        self._access = Access.of(client)
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._is_switching = False

    async def start(self) -> None:
        config = self._client.vllm_config
        self.switcher = await asyncio.to_thread(Switcher, config, self)

    async def switch(self, method: Callable[..., T], *args: Any) -> T:
        """Call one of the switcher's methods that move the weights."""
        # Even if the caller is cancelled, the ranks must not be left half-way.
        return await asyncio.shield(self._in_turn(method, args, is_switch=True))

    async def copy(self, method: Callable[..., T], *args: Any) -> T:
        """Call one that copies them out, for which the workers must be as free."""
        return await asyncio.shield(self._in_turn(method, args, is_switch=False))

    async def _in_turn(
        self, method: Callable[..., T], args: tuple[Any, ...], is_switch: bool
    ) -> T:
        async with self._turn:
            self._access.check(Use.SWITCH)
            self._is_switching = is_switch
            try:
                return await asyncio.to_thread(method, *args)
            except Exception:
                if State.STOPPING in self._access.states:
                    self._access.check(Use.SWITCH)  # Raises: that is the cause.
                raise
            finally:
                self._is_switching = False

    async def version(self) -> Report:
        # In a switch the engine cannot answer, and the old version holds until the end.
        if not self._is_switching:
            self.switcher.notice(await self._client.get_weight_version())
        return self.switcher.known_version

    async def recipe(self) -> Recipe:
        if self._is_switching:
            return await asyncio.to_thread(self.switcher.recipe, is_checked=False)
        async with self._turn:
            return await asyncio.to_thread(self.switcher.recipe)

    # The switcher calls the next two, from its thread.

    def call(self, method: str, *args: Any) -> list[Any]:
        return self._wait(self._on_engines(method, *args))

    @contextmanager
    def idle(self) -> Iterator[None]:
        try:
            self._wait(self._drain())
            yield
        finally:
            self._loop.call_soon_threadsafe(self._admit_again)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _on_engines(self, method: str, *args: Any) -> list[Any]:
        if State.STOPPING in self._access.states and self.switcher.is_mixed:
            raise Failure(State.STOPPING.value)  # There is nothing left to undo.
        # Upstream's own wrappers return only the first data-parallel engine's reply.
        return await self._client.engine_core.call_utility_all_async(method, *args)

    def _admit_again(self) -> None:
        switcher, version = self.switcher, self.switcher.known_version["weight_version"]
        self._access.set(State.MIXED, switcher.is_mixed)
        self._access.set(State.PERTURBED, switcher.is_perturbed, version)
        self._access.set(State.SWITCHING, False)

    async def _drain(self) -> None:
        self._access.check(Use.SWITCH)
        self._access.set(State.SWITCHING, True)
        running = self._client.output_processor.request_states
        timeout = self._client.vllm_config.perturb_config.drain_timeout
        deadline = time.monotonic() + timeout
        while running or self._access.num_groups:
            if await self._is_halted():
                # Those with no token yet start afresh once the caches are cleared.
                if count := sum(not r.is_prefilling for r in running.values()):
                    raise Refusal(
                        f"generation is paused with {count} requests part-way; resume "
                        "or abort them first"
                    )
                return
            if time.monotonic() > deadline:
                raise Refusal(
                    f"{len(running)} requests outlasted --perturb-drain-timeout"
                )
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _is_halted(self) -> bool:
        """A `wait` pause goes on stepping until its running requests end."""
        if not await self._client.is_paused():
            return False
        if any(await self._on_engines("has_work")):
            return False
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # The last outputs are on their way.
        return True
