"""Switch every rank's weights between two requests, or not at all.

All of it is synchronous, and knows an engine only as an `Engine`. So it serves the API
server, `vllm.LLM` and an export alike. Call one method at a time, apart from `notice`
and the properties, which may be used during a switch.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from vllm.logger import init_logger
from vllm.perturb import commits, recipes
from vllm.perturb.errors import Failure, Refusal
from vllm.perturb.history import Entry, History, digest_of, encode, version_of
from vllm.perturb.journal import Journal, root_of
from vllm.perturb.mover import Itinerary, Mover
from vllm.perturb.ranks import Coverage, Listing, results
from vllm.perturb.state import MAX_TERMS, Checkpoint, Recipe, Term, steps_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

_CACHE_ATTEMPTS = 20
_CACHE_RETRY_SECONDS = 0.05
_RUNS_SHOWN = 3

Edit = Callable[[tuple[Term, ...]], Sequence[Term]]
Report = dict[str, Any]


class Engine(Protocol):
    def call(self, method: str, *args: Any) -> list[Any]:
        """A method of `EngineCore`, on each data-parallel engine."""

    def idle(self) -> AbstractContextManager[None]:
        """No request runs inside. It may raise a `Refusal`."""


class Switcher:
    def __init__(self, config: "VllmConfig", engine: Engine) -> None:
        assert config.perturb_config is not None
        self._config, self._engine = config.perturb_config, engine
        self.coverage = Coverage.of(self.on_ranks("describe"), self._config)
        if self._config.members:
            self.on_ranks("check_members")
        self._checkpoint = Checkpoint(
            name=config.model_config.model, fingerprint=self.coverage.fingerprint
        )
        self._blank = recipes.blank(config, self._checkpoint)
        self._history = History(self._blank.settings, self._blank.commits)
        root = root_of(self._config.journal)
        self._journal = None if root is None else Journal(root, self._blank)
        self._mover = Mover(
            self.on_ranks, self._history, self._journal, self._config.snapshot_seconds
        )
        self._labels: dict[str, str] = {}
        """By digest, the versions that were set by upstream's means."""
        self._is_adopting = False
        self.is_mixed = False
        """A switch failed and could not be undone, so no request may run."""
        if self._journal is not None:
            self._journal.prune()
            self._tell_of_runs()

    def _tell_of_runs(self) -> None:
        journal = self.runs()
        if not (runs := journal["runs"][:_RUNS_SHOWN]):
            return
        line = "{base_version} with {num_commits} commits, last served at {time}"
        logger.warning(
            "These are the checkpoint's own weights. The journal %s holds earlier runs "
            "on them, most recently %s. To go on with the first, POST "
            '{"base_version": "%s"} to /perturbation/resume.',
            journal["folder"],
            "; ".join(line.format(**run) for run in runs),
            runs[0]["base_version"],
        )

    @property
    def terms(self) -> tuple[Term, ...]:
        return self._history.terms

    @property
    def is_perturbed(self) -> bool:
        return self.is_mixed or bool(self._history.digest)

    @property
    def known_version(self) -> Report:
        """What `version` gives, without asking the engine."""
        history = self._history
        return {
            "weight_version": "unknown" if self.is_mixed else self._name(history),
            "base_version": version_of(history.base_digest),
            "num_commits": len(history.entries),
        }

    def _name(self, history: History) -> str:
        return self._labels.get(history.digest, version_of(history.digest))

    def notice(self, version: str) -> None:
        """The engine's is the one version, and others may have set it."""
        if not self.is_mixed and version != self._name(self._history):
            self._labels[self._history.digest] = version

    def version(self) -> Report:
        self.notice(self._engine.call("get_weight_version")[0])
        return self.known_version

    def runs(self) -> Report:
        if self._journal is None:
            return {"folder": None, "runs": []}
        return {"folder": str(self._journal.folder), "runs": self._journal.runs()}

    def recipe(self, is_checked: bool = True) -> Recipe:
        """Without the check for an update by other means, it asks no rank."""
        if is_checked:
            self._check_not_updated()
        return recipes.recipe_of(self._history, self._blank)

    def listing(self) -> Listing:
        version = self.version()["weight_version"]
        return Listing(
            weight_version=version, recipe=self.recipe(), coverage=self.coverage
        )

    def read(self, names: Sequence[str], if_version: str) -> list[bytes]:
        """Each rank's encoded pieces of these tensors, as they are served."""
        self._check_not_mixed()
        self.version()
        self._check_version(if_version)
        return self.on_ranks("send", names)

    def switch(self, edit: Edit) -> Report:
        """Serve the base plus `edit(the current list)`."""
        if len(terms := edit(self.terms)) > MAX_TERMS:
            raise Refusal(f"{MAX_TERMS} calls are stacked; /store_base or /reset")
        return self._switch(self._history.with_terms(terms))

    def commit(self, terms: Sequence[Term], if_version: str | None = None) -> Report:
        """Add `terms` to the base. The list stays on top of it."""
        commits.check(terms, self._config)
        self.version()
        if not steps_of(terms):
            return self.commit_nothing(if_version)
        self._check_version(if_version)
        entry = Entry(encode(terms), is_commit=True)
        return self._switch(self._history.with_entries([entry]), terms)

    def commit_nothing(self, if_version: str | None) -> Report:
        """It asks no engine, and may be used during a switch."""
        self._check_version(if_version)
        return self._report((), 0, 0.0)

    def store_base(self) -> Report:
        """Make the list part of the base, or else an update by other means."""
        self._check_not_mixed()
        self.on_ranks("rehook_members")
        if self._is_updated():
            return self._adopt()
        # In float32 nothing is rounded, so the weights and their version can stay.
        entry = Entry(encode(self.terms), is_commit=self.coverage.is_narrow)
        wanted = self._history.with_entries([entry]).with_terms(())
        return self._switch(wanted, self.terms)

    def restore(self, recipe: Recipe) -> Report:
        """Serve what `recipe` describes, whatever was being served."""
        if cause := recipe.other_checkpoint(self._checkpoint):
            raise Refusal(cause)
        wanted = recipes.history_of(recipe)
        ours = self._blank.flags(wanted.has_commits)
        for flag, value in recipe.flags(wanted.has_commits).items():
            if value != ours[flag]:
                raise Refusal(
                    f"the recipe needs {flag} {value!r:.200}, and this server has "
                    f"{ours[flag]!r}"
                )
        return self._switch(replace(wanted, commits=self._blank.commits))

    def resume(self, base_version: str) -> Report:
        """Serve a base that the journal holds, with an empty list."""
        start = History(self._blank.settings, self._blank.commits)
        for origin in ("", self._history.origin):
            if base_version == version_of(origin):
                return self._switch(replace(start, origin=origin))
        if self._journal is None:
            raise Refusal("this server runs with --perturb-journal off")
        return self._switch(self._journal.read(base_version, start))

    def _check_version(self, expected: str | None) -> None:
        if expected not in (None, version := self.known_version["weight_version"]):
            raise Refusal(f"the weight version is {version!r}, not {expected!r:.100}")

    def _check_not_mixed(self) -> None:
        if self.is_mixed:
            raise Refusal("the last switch failed half-way; repeat it first")

    def _is_updated(self) -> bool:
        return self._is_adopting or any(self.on_ranks("is_updated"))

    def _check_not_updated(self) -> None:
        if self._is_updated():
            raise Refusal(
                "the weights were updated by other means, which no recipe holds and a "
                "switch would undo; POST /store_base to make them the base"
            )

    def _adopt(self) -> Report:
        """Begin a new history, from what an update by other means has left."""
        self.version()
        with self._engine.idle():
            start = time.perf_counter()
            self.on_ranks("check_adopt")
            self._is_adopting = True
            checksums = self.on_ranks("adopt")
            origin = digest_of(checksums) if any(checksums) else ""
            label = self._labels.get(self._history.digest)
            self._labels = {} if label is None else {origin: label}
            adopted = History(self._blank.settings, self._blank.commits, origin)
            self._history = self._mover.held = adopted
            self._is_adopting = False
            self._serve_or_undo(adopted, Itinerary(None, 0), None)
        return self._report((), 0, time.perf_counter() - start)

    def _switch(self, wanted: History, added: Sequence[Term] | None = None) -> Report:
        """The report is on the list, or on what is `added` to the base."""
        if wanted.origin != self._history.origin:
            raise Refusal(
                "those weights begin from an update by other means that this server "
                "does not hold"
                if wanted.origin
                else "the base holds a weight update by other means, which going back "
                "would undo; restart the server"
            )
        self.coverage.check_takes(wanted, self._config)
        self.version()
        with ExitStack() as stack:
            publish = None
            if wanted.entries and wanted.base_digest != self._history.base_digest:
                recipes.check_size(wanted)
                if self._journal is not None:
                    publish = stack.enter_context(self._journal.saving(wanted))
            with self._engine.idle():
                start = time.perf_counter()
                self._check_not_updated()
                itinerary = self._mover.itinerary_to(wanted)
                in_base, in_list = self._serve_or_undo(wanted, itinerary, publish)
        seconds = time.perf_counter() - start
        self._mover.snapshot_if_due()
        if added is None:
            return self._report(wanted.terms, in_list, seconds)
        return self._report(added, in_base, seconds)

    def _report(self, terms: Sequence[Term], changed: int, seconds: float) -> Report:
        is_low_rank = bool(terms) and all(term.rank for term in terms)
        num_touched, num_skipped = self.coverage.count(is_low_rank)
        return {
            "weight_version": self.known_version["weight_version"],
            "tensors_touched": num_touched,
            "tensors_skipped": num_skipped,
            "changed_share": changed / self.coverage.num_elements,
            "seconds": seconds,
        }

    def _serve_or_undo(
        self, wanted: History, itinerary: Itinerary, publish: Callable[[], None] | None
    ) -> tuple[int, int]:
        try:
            num_changed = self._serve(wanted, itinerary)
            if publish is not None:
                publish()
        except BaseException as cause:  # In process, Ctrl-C can come at any point.
            self.is_mixed, outcome = True, "the previous weights are being served"
            try:
                self._serve(self._history, self._mover.itinerary_to(self._history))
                self.is_mixed = False
            except Exception as error:
                logger.error("A failed weight switch could not be undone: %r", error)
                outcome = "undoing it failed too, so no request runs until one succeeds"
            if not isinstance(cause, Exception):
                raise
            raise Failure(f"the switch failed ({cause}); {outcome}") from cause
        self._history, self.is_mixed = wanted, False
        return num_changed

    def _serve(self, wanted: History, itinerary: Itinerary) -> tuple[int, int]:
        """Returns how many elements changed in the base, and then by the list."""
        in_base = self._mover.move(wanted, itinerary)
        in_list = sum(self.on_ranks("write", steps_of(wanted.terms)))
        self._clear_caches()
        self._engine.call("set_weight_version", self._name(wanted))
        return in_base, in_list

    def _clear_caches(self) -> None:
        # The multimodal processor's cache stays: waiting requests point into it.
        self._engine.call("reset_encoder_cache")
        for attempts_left in reversed(range(_CACHE_ATTEMPTS)):
            # A step still in flight holds the blocks of a request that has just ended.
            try:
                if all(self._engine.call("reset_prefix_cache", True, True)):
                    return
            except Exception:
                if not attempts_left:
                    raise
            time.sleep(_CACHE_RETRY_SECONDS)
        raise RuntimeError("the KV connector did not clear its cache")

    def on_ranks(self, *call: Any) -> list[Any]:
        engines = self._engine.call("collective_rpc", "perturb_rpc", None, call)
        return results(reply for ranks in engines for reply in ranks)
