"""Switch every rank's weights between two requests, or not at all.

The engine is never paused here, so a caller's own pause stays as it is. New requests
wait in `Access.admit`, and the running ones finish.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError
from vllm.fork import access
from vllm.fork.access import Access, Use
from vllm.logger import init_logger
from vllm.perturb.ranks import Coverage, results
from vllm.perturb.remote import Listing
from vllm.perturb.state import (
    MAX_TERMS,
    Commit,
    Recipe,
    Settings,
    State,
    Stored,
    Term,
    base_calls,
    steps_of,
)

logger = init_logger(__name__)

_DRAIN_POLL_SECONDS = 0.005
_CACHE_ATTEMPTS = 20
_CACHE_RETRY_SECONDS = 0.05

Edit = Callable[[tuple[Term, ...]], Sequence[Term]]


def conflict(cause: str) -> GracefulHTTPError:
    return GracefulHTTPError(cause, HTTPStatus.CONFLICT)


class Switcher:
    def __init__(
        self, engine: Any, is_poc_busy: Callable[[], bool] | None = None
    ) -> None:
        """`is_poc_busy` is for work that does not report itself to `Access`."""
        self._engine = engine
        self._config = engine.vllm_config.perturb_config
        self._is_poc_busy = is_poc_busy
        self._turn = asyncio.Lock()
        self._access = Access.of(engine)
        self._are_weights_mixed = False
        self._is_base_mixed = False
        self.state = State(Settings.model_validate(self._config))
        self._held: tuple[Stored, ...] | None = ()
        """What the ranks have folded into their base. None after a failure there."""

    async def start(self) -> None:
        self._coverage = Coverage.of(await self._on_ranks("describe"), self._config)
        if self._config.members:
            await self._on_ranks("check_members")
        self._checkpoint_version = await self._engine.get_weight_version()

    @property
    def is_switching(self) -> bool:
        return access.State.SWITCHING in self._access.states

    @property
    def is_perturbed(self) -> bool:
        return self._are_weights_mixed or bool(self.state.digest)

    @property
    def version(self) -> str:
        return "unknown" if self._are_weights_mixed else self._version_of(self.state)

    def _version_of(self, state: State) -> str:
        digest = state.digest
        return f"perturb-{digest}" if digest else self._checkpoint_version

    def recipe(self) -> Recipe:
        config, state = self._engine.vllm_config, self.state
        return Recipe.of(config, state.stored, state.terms, self._coverage.fingerprint)

    async def wait_out_switch(self) -> None:
        await self._access.wait_out_switch()

    async def admit(self) -> None:
        await self._access.admit(Use.INFERENCE)

    async def switch(self, edit: Edit) -> dict[str, Any]:
        """Serve the base plus `edit(the current list)`."""
        # Even if the caller is cancelled, the ranks must not be left half-way.
        return await asyncio.shield(self._switch(lambda s: s.with_terms(edit(s.terms))))

    async def store_base(self) -> dict[str, Any]:
        return await asyncio.shield(self._store_base())

    async def commit(
        self, terms: Sequence[Term], if_version: str | None = None
    ) -> dict[str, Any]:
        """Add `terms` to the base. The list stays on top of it."""

        def committed(state: State) -> State:
            self._check_version(if_version)
            return state.with_commit(terms, self._config.commits)

        self._check_takes([Commit(commit=list(terms))])
        return await asyncio.shield(self._switch(committed, terms))

    async def restore(self, recipe: Recipe) -> dict[str, Any]:
        """Serve what `recipe` describes, whatever was being served."""
        model = self._engine.vllm_config.model_config.model
        if cause := recipe.other_checkpoint(model, self._coverage.fingerprint):
            raise conflict(cause)
        ours = Recipe.of(self._engine.vllm_config, [Commit(commit=[])], []).flags()
        for flag, wanted in recipe.flags().items():
            if wanted != ours[flag]:
                raise conflict(
                    f"the recipe needs {flag} {wanted!r:.200}, and this server has "
                    f"{ours[flag]!r}"
                )
        state = await asyncio.to_thread(State.of, recipe)
        self._check_takes(state.stored)
        return await asyncio.shield(self._switch(lambda _: state))

    def listing(self) -> Listing:
        return Listing(
            weight_version=self.version, recipe=self.recipe(), coverage=self._coverage
        )

    async def read(self, names: Sequence[str], if_version: str) -> list[bytes]:
        """Each rank's encoded pieces of these tensors, as they are served."""
        async with self._turn:
            self._check_access()
            if self._are_weights_mixed:
                raise conflict("the last switch failed half-way; repeat it first")
            self._check_version(if_version)
            return await self._on_ranks("send", names)

    def _check_version(self, expected: str | None) -> None:
        if expected not in (None, self.version):
            raise conflict(
                f"the weight version is {self.version!r}, not {expected!r:.100}"
            )

    def _check_takes(self, lists: Sequence[Stored]) -> None:
        self._coverage.check_takes(lists, self._config)

    async def _switch(
        self, change: Callable[[State], State], committed: Sequence[Term] | None = None
    ) -> dict[str, Any]:
        """The report is on the list, or on `committed` if that is given."""
        async with self._turn:
            if self._is_base_mixed:
                raise conflict("the last /store_base failed half-way; repeat it first")
            state = change(self.state)
            if len(state.terms) > MAX_TERMS:
                raise conflict(f"{MAX_TERMS} calls are stacked; /store_base or /reset")
            self._check_takes([state.terms])
            async with self._gate_closed():
                await self._drain()
                start = time.perf_counter()
                await self._check_base(state)
                try:
                    num_changed = await self._serve(state)
                except Exception as error:
                    if access.State.STOPPING in self._access.states:
                        self._check_access()  # Raises: there is nothing left to undo.
                    raise await self._undo(error) from error
        step, terms = (
            ("write", state.terms) if committed is None else ("commit", committed)
        )
        num_touched, num_skipped = self._coverage.count(terms)
        return {
            "weight_version": self._version_of(state),
            "tensors_touched": num_touched,
            "tensors_skipped": num_skipped,
            "changed_share": num_changed.get(step, 0) / self._coverage.num_elements,
            "seconds": time.perf_counter() - start,
        }

    async def _check_base(self, state: State) -> None:
        """Let any rank refuse while nothing has been touched."""
        steps = {step for step, *_ in base_calls(self._held, state.stored)}
        for step in ("reload", "commit"):
            if step in steps:
                await self._on_ranks(f"check_{step}")

    async def _store_base(self) -> dict[str, Any]:
        async with self._turn:
            self._check_access()
            if self._are_weights_mixed:
                raise conflict("the last switch failed half-way; repeat it first")
            # The served weights stay as they are, so requests need not wait.
            await self._on_ranks("check_store")
            self._is_base_mixed = True
            await self._on_ranks("store")
            self._is_base_mixed = False
            self.state = self.state.as_base()
            self._held = self.state.stored
            return {"weight_version": self.version}

    def _check_access(self) -> None:
        self._access.check(Use.SWITCH)
        if self._is_poc_busy is not None and self._is_poc_busy():
            raise conflict(access.State.JOBS.value)

    @asynccontextmanager
    async def _gate_closed(self) -> AsyncIterator[None]:
        self._check_access()
        self._access.set(access.State.SWITCHING, True)
        try:
            yield
        finally:
            self._access.set(access.State.MIXED, self._are_weights_mixed)
            self._access.set(access.State.PERTURBED, self.is_perturbed, self.version)
            self._access.set(access.State.SWITCHING, False)

    async def _drain(self) -> None:
        running = self._engine.output_processor.request_states
        deadline = time.monotonic() + self._config.drain_timeout
        while running or self._access.num_groups:
            if await self._is_halted():
                # Those with no token yet start afresh once the caches are cleared.
                if count := sum(not r.is_prefilling for r in running.values()):
                    raise conflict(
                        f"generation is paused with {count} requests part-way; resume "
                        "or abort them first"
                    )
                return
            if time.monotonic() > deadline:
                raise conflict(
                    f"{len(running)} requests outlasted --perturb-drain-timeout"
                )
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _is_halted(self) -> bool:
        """A `wait` pause goes on stepping until its running requests end."""
        if not await self._engine.is_paused():
            return False
        if any(await self._on_engines("has_work")):
            return False
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # The last outputs are on their way.
        return True

    async def _serve(self, state: State) -> dict[str, int]:
        """Returns how many elements the last `commit` and `write` changed."""
        self._are_weights_mixed = True
        num_changed = {}
        held, self._held = self._held, None
        for call in base_calls(held, state.stored):
            replies = await self._on_ranks(*call)
            if call[0] == "commit":
                num_changed["commit"] = sum(replies)
        self._held = state.stored
        num_changed["write"] = sum(await self._on_ranks("write", steps_of(state.terms)))
        await self._clear_caches()
        await self._on_engines("set_weight_version", self._version_of(state))
        self.state, self._are_weights_mixed = state, False
        return num_changed

    async def _undo(self, cause: Exception) -> GracefulHTTPError:
        outcome = "the previous weights are being served"
        try:
            await self._serve(self.state)
        except Exception:
            logger.exception("A failed weight switch could not be undone")
            outcome = "undoing it failed too, so requests get 503 until one succeeds"
        return GracefulHTTPError(
            f"the switch failed ({cause}); {outcome}", HTTPStatus.INTERNAL_SERVER_ERROR
        )

    async def _clear_caches(self) -> None:
        # The multimodal processor's cache stays: waiting requests point into it.
        await self._on_engines("reset_encoder_cache")
        for attempts_left in reversed(range(_CACHE_ATTEMPTS)):
            # A step still in flight holds the blocks of a request that has just ended.
            try:
                if all(await self._on_engines("reset_prefix_cache", True, True)):
                    return
            except Exception:
                if not attempts_left:
                    raise
            await asyncio.sleep(_CACHE_RETRY_SECONDS)
        raise RuntimeError("the KV connector did not clear its cache")

    async def _on_engines(self, method: str, *args: Any) -> list[Any]:
        # Upstream's own wrappers return only the first data-parallel engine's reply.
        return await self._engine.engine_core.call_utility_all_async(method, *args)

    async def _on_ranks(self, *call: Any) -> list[Any]:
        engines = await self._on_engines("collective_rpc", "perturb_rpc", None, call)
        return results(reply for ranks in engines for reply in ranks)
