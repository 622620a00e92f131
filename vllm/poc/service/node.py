"""The server's one PoC node: at most one round, one job queue, and their callbacks."""

import asyncio
import time
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from yarl import URL

from vllm import envs
from vllm.config.poc import PocConfig
from vllm.fork.access import Access, State
from vllm.fork.conventions import conventions
from vllm.logger import init_logger
from vllm.poc import artifacts
from vllm.poc.service import liveness
from vllm.poc.service.callbacks import JobCallbacks, RoundFeed
from vllm.poc.service.errors import ComputeError, PocError, RoundRunningError
from vllm.poc.service.generate_queue import GenerateQueue
from vllm.poc.service.jobs import Job
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.paths import Paths
from vllm.poc.service.round_refusal import round_notice
from vllm.poc.service.rounds import Round
from vllm.poc.service.schemas import Params, RoundRequest, WorkRequest
from vllm.poc.service.selfcheck import SelfCheck
from vllm.poc.service.transport import Transport
from vllm.poc.service.urls import RefusedUrl, UrlPolicy, endpoint
from vllm.poc.service.watch import Watch
from vllm.poc.service.weights import ServedWeights
from vllm.poc.service.windows import Windows
from vllm.poc.service.workloads import Scheme, Workload
from vllm.v1.nonce import Path

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

logger = init_logger(__name__)

# The node manager kills a server 20 s after SIGINT.
_SHUTDOWN_GRACE_SECONDS = 2.0


class Node:
    def __init__(
        self,
        engine: "AsyncLLM",
        model_names: list[str],
        metrics: Metrics,
        model_path: str | None = None,
    ) -> None:
        self._engine = engine
        self._model_names = model_names
        self._model_path = model_path
        self._metrics = metrics
        self._config = PocConfig.of(engine.vllm_config)
        self._urls = UrlPolicy(self._config.callback_allowed_hosts)
        self._manager = NonceManager(engine, metrics)
        self._access = Access.of(engine)
        self._weights = ServedWeights(engine)
        self._paths = Paths(self._config, metrics)
        self._check = SelfCheck(engine.vllm_config, self._manager, self._paths, metrics)
        self._watch = Watch(
            self._check, self._paths, self._access, self._manager.is_ready
        )
        self._checks_itself = engine.vllm_config.features.self_check == "on"
        self._transport = Transport(self._config, metrics)
        self._callbacks = JobCallbacks(self._config, self._transport, metrics)
        self._windows = Windows(self._config.window)
        self._round: Round | None = None
        self.num_stops = 0
        """A route notes this as a request arrives, for `require_no_stop`."""
        self._no_round = asyncio.Event()
        self._set_round(None)
        self._feeds: set[asyncio.Task[None]] = set()
        self.queue = GenerateQueue(
            self._config,
            self._run_job,
            self._callbacks,
            metrics,
            self._no_round,
            self._weights,
        )
        self._chores = [
            self._watch.task,
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._end_round_at_shutdown()),
        ]

    async def start(self) -> None:
        """Learn what the workers can do, and choose each scheme's path."""
        await self._manager.survey()
        # With fault tolerance, vLLM serves on without a rank that it has lost.
        if not self._engine.vllm_config.parallel_config.enable_fault_tolerance:
            self._chores.append(asyncio.create_task(self._end_engine_if_stalled()))
        schemes = [Scheme.PREFILL] if self._manager.decoding.obstacle else Scheme
        fastest = dict.fromkeys(schemes, Path(self._config.path))
        for scheme, path in fastest.items():
            self._paths.take(scheme, path)
        if self._checks_itself:
            await self._check.settle(fastest)

    async def _end_engine_if_stalled(self) -> None:
        lost = await liveness.until_lost(self._manager.beacons)
        if State.STOPPING not in self._access.states:
            logger.error("The engine has stalled: %s no longer answers.", lost)
            # As when the engine dies: all work fails, and `/health` answers 503.
            assert self._engine.output_handler is not None
            self._engine.output_handler.cancel()

    async def _run_job(
        self, job: Job, may_submit: asyncio.Event | None
    ) -> dict[str, Any]:
        return await job.run(self._manager, self._paths, may_submit, self._on_doubt)

    def _on_doubt(self, scheme: Scheme) -> None:
        if self._checks_itself:
            self._watch.doubt(scheme)

    @property
    def owns_engine(self) -> bool:
        return State.ROUND_OWNS_ENGINE in self._access.states

    @property
    def is_busy(self) -> bool:
        return self._round is not None or bool(self.queue.tasks)

    async def require_awake(self) -> None:
        """Raise if the engine is paused, as the work would fail or wait on it."""
        if State.SWITCHING in self._access.states:
            return  # The engine could not answer until the weight switch ends.
        core: Any = self._engine.engine_core
        if any(await core.call_utility_all_async("is_sleeping")):
            raise ComputeError("the engine is paused or asleep")

    def require_no_stop(self, num_stops: int) -> None:
        """Call it last before work starts, as a stop may pass a request that waits."""
        if self.num_stops != num_stops:
            raise PocError(HTTPStatus.CONFLICT, "the request was cancelled by /stop")

    def accept(self, body: WorkRequest) -> URL | None:
        """Refuse work that this server cannot do. Returns its callback URL, if any."""
        self._check_params(body.params)
        if conventions().refuses_debug and body.debug and body.params.decodes:
            cause = "debug: this server does not return a step's indices and values"
            raise PocError(HTTPStatus.BAD_REQUEST, cause)
        try:
            url = self._urls.parse(body.url) if body.url else None
        except RefusedUrl as error:
            raise PocError(HTTPStatus.BAD_REQUEST, f"url: {error}") from None
        self._manager.check_engine()
        self._paths.fit(Workload.of(body))
        return url

    def _check_params(self, params: Params) -> None:
        requested = {"model": params.model, **params.shape()}
        pinned = {"seq_len": self._config.seq_len, "k_dim": self._config.k_dim}
        is_served = params.model in self._model_names or (
            conventions().accepts_model_path and params.model == self._model_path
        )
        fields = [] if is_served else ["model"]
        fields += [
            k for k, value in pinned.items() if value not in (None, requested[k])
        ]
        if fields:
            detail = {
                "error": "params mismatch",
                "fields": fields,
                "requested": requested,
                "deployed": {"model": self._model_names[0], **pinned},
            }
            raise PocError(HTTPStatus.CONFLICT, detail)
        if params.decodes:
            if (params.max_tokens or 0) < conventions().min_decode_steps:
                raise PocError(
                    HTTPStatus.BAD_REQUEST,
                    "params: the decode scheme needs max_tokens of 1 or more",
                )
            self._manager.decoding.check(params)
        model = self._engine.model_config
        if params.seq_len >= model.max_model_len:
            raise PocError(
                HTTPStatus.BAD_REQUEST,
                f"params.seq_len: must be below max_model_len, {model.max_model_len}",
            )
        if params.k_dim > model.get_hidden_size():
            raise PocError(
                HTTPStatus.BAD_REQUEST,
                f"params.k_dim: exceeds the hidden size, {model.get_hidden_size()}",
            )

    async def start_round(self, body: RoundRequest, num_stops: int) -> None:
        url = self.accept(body)
        await self.require_awake()
        self.require_no_stop(num_stops)
        if self._round is not None:
            raise RoundRunningError(HTTPStatus.CONFLICT, "a round is already running")
        self._weights.require_checkpoint("a round")
        workload = self._paths.fit(Workload.of(body))
        make_feed = partial(
            RoundFeed,
            None if url is None else endpoint(url, "generated"),
            body.identifiers() | {"encoding": artifacts.encoding(body.params.k_dim)},
            self._config,
            self._transport,
            self._metrics,
        )
        started = Round(
            body, workload, self._manager, self._windows, self._metrics, make_feed
        )
        self._feeds.add(started.feed.task)
        started.feed.task.add_done_callback(self._feeds.discard)
        num_non_finite = self._manager.num_non_finite
        started.task.add_done_callback(
            lambda _: self._on_round_end(started, num_non_finite)
        )
        self._set_round(started)
        if self.owns_engine:
            # Abort chat by the ids that clients know, which also aborts every child of
            # a request with `n > 1`.
            await self._engine.abort(
                list(self._engine.output_processor.external_req_ids)
            )

    def note_refusal(self, body: RoundRequest | None, error: PocError) -> None:
        """Nothing is lost if the caller only repeats the round that is running."""
        running = self._round.config() if self._round else {}
        if not (body and body.identifiers().items() <= running.items()):
            self._metrics.rounds_refused.inc()
            logger.warning("PoC round refused: %.500r", error.detail)

    def _on_round_end(self, ended: Round, num_non_finite_before: int) -> None:
        if not ended.task.cancelled() and ended.task.exception():
            self._metrics.rounds_failed.inc()
        if self._round is ended:
            self._set_round(None)
        if self._checks_itself:
            self._watch.add_round(ended.workload, ended.sample())
        # These were withheld, so the sample cannot show them.
        if self._manager.num_non_finite > num_non_finite_before:
            self._on_doubt(ended.workload.scheme)

    def _set_round(self, current: Round | None) -> None:
        self._round = current
        self._metrics.round_active.set(current is not None)
        for scheme in Scheme:
            is_mined = current is not None and current.workload.scheme == scheme
            self._metrics.mining.labels(scheme).set(is_mined)
        self._access.set(State.ROUND, current is not None)
        owns_engine = current is not None and self._config.priority == "poc"
        self._access.set(State.ROUND_OWNS_ENGINE, owns_engine, round_notice())
        if current is None:
            self._no_round.set()
        else:
            self._no_round.clear()

    def stop(self) -> None:
        self.num_stops += 1
        self.queue.cancel_all()
        self._end_round()

    def _end_round(self) -> None:
        if self._round is not None:
            self._round.task.cancel()
            self._set_round(None)

    async def _end_round_at_shutdown(self) -> None:
        """End the round before the engine stops, to leave time for its callbacks."""
        await self._access.until(State.STOPPING, True)
        self._end_round()

    def status(self) -> dict[str, Any]:
        if self._round is None:
            return {"status": "IDLE", "config": None, "stats": None}
        return {
            "status": "GENERATING",
            "config": self._round.config(),
            "stats": self._round.stats(),
        }

    async def _tick(self) -> None:
        while True:
            start, before = time.monotonic(), self._manager.num_computed
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            rate = (self._manager.num_computed - before) / (time.monotonic() - start)
            self._metrics.rate.set(rate)
            self.queue.expire()
            if self.is_busy:
                logger.info(
                    "PoC: %.0f nonces/min, %d in this round, %d jobs unfinished",
                    60 * rate,
                    self._round.num_mined if self._round else 0,
                    len(self.queue.tasks),
                )

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        self.stop()
        if tasks := [*self._feeds, *self._callbacks.pending]:
            _, late = await asyncio.wait(tasks, timeout=_SHUTDOWN_GRACE_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.wait(tasks)
        await self._transport.close()
