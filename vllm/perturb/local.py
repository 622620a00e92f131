"""Perturbation and members for a `vllm.LLM` in the caller's own process."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from vllm.lora.request import LoRARequest
from vllm.perturb import commits, recipes
from vllm.perturb.errors import BadInput, Refusal
from vllm.perturb.members import names
from vllm.perturb.state import Term
from vllm.perturb.switcher import Report, Switcher

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.v1.engine.llm_engine import LLMEngine

AnyTerm = Term | Mapping[str, Any]


def _terms(given: Iterable[AnyTerm]) -> list[Term]:
    return [Term.model_validate(term) for term in given]


def _refuse_request(*_: Any, **__: Any) -> NoReturn:
    raise Refusal("a weight switch failed and could not be undone; put a list again")


class _LocalEngine:
    """An `LLMEngine`, as a `Switcher` needs it."""

    def __init__(self, engine: "LLMEngine") -> None:
        self._engine = engine
        self.switcher = Switcher(engine.vllm_config, self)

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self._engine.engine_core, method)(*args)]

    @contextmanager
    def idle(self) -> Iterator[None]:
        # Only the caller could finish them, and it is waiting for us.
        if count := self._engine.get_num_unfinished_requests():
            raise Refusal(f"{count} requests are unfinished; wait_for_completion first")
        try:
            yield
        finally:
            vars(self._engine).pop("add_request", None)
            if self.switcher.is_mixed:
                vars(self._engine)["add_request"] = _refuse_request


class LocalWeights:
    """Each method does what its route does on a server, and returns its reply."""

    def __init__(self, engine: "LLMEngine") -> None:
        config = engine.vllm_config
        if config.perturb_config is None:
            raise BadInput("make the LLM with perturb_config=PerturbConfig()")
        self._engine, self._config = engine, config.perturb_config
        self._served_names = [str(config.model_config.served_model_name)]
        self._names = names.MemberNames(self._served_names, self._config)
        self._switcher = _LocalEngine(engine).switcher

    @staticmethod
    def of(llm: "LLM") -> "LocalWeights":
        """Always the same one, since it holds the history of that LLM's weights."""
        if "local_weights" not in vars(llm):
            vars(llm)["local_weights"] = LocalWeights(llm.llm_engine)
        return vars(llm)["local_weights"]

    def members(self, models: Iterable[str]) -> list[Any]:
        """The `lora_request` of `LLM.generate` for these names, one for each prompt.

        That of the base is None, which upstream takes though its annotation does not.
        """
        # Upstream would remember each member's id for ever. Ours are never shared.
        self._engine._lora_adapters.clear()
        return [self._member(model) for model in models]

    def _member(self, model: str) -> LoRARequest | None:
        if not self._names.accepts(model):
            raise BadInput(f"{model!r:.100} is no member. The form is {names.FORM}")
        return self._names.adapter_of(model)

    def put(self, terms: Iterable[AnyTerm]) -> Report:
        """Serve the base plus this list, whatever was being served."""
        return self._switcher.switch(lambda _: _terms(terms))

    def store_base(self) -> Report:
        return self._switcher.store_base()

    def commit(
        self,
        members: Mapping[str, float] | None = None,
        terms: Iterable[AnyTerm] = (),
        if_version: str | None = None,
    ) -> Report:
        """`members` has each name's weight."""
        weighted = [
            commits.Member(model=model, weight=float(weight))
            for model, weight in (members or {}).items()
        ]
        added = commits.terms_of_members(weighted, self._served_names, self._config)
        return self._switcher.commit(_terms(terms) + added, if_version)

    def version(self) -> Report:
        return self._switcher.version()

    def journal(self) -> Report:
        return self._switcher.runs()

    def resume(self, base_version: str) -> Report:
        return self._switcher.resume(base_version)

    def recipe(self) -> bytes:
        """The contents of a recipe's file."""
        return self._switcher.recipe().model_dump_json(exclude_defaults=True).encode()

    def put_recipe(self, recipe: bytes) -> Report:
        return self._switcher.restore(recipes.parse(recipe))
