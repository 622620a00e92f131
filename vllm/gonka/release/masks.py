"""In the engine core: a grammar starts where it does on 0.30, with the same masks."""

from typing import Any

from vllm.config import VllmConfig
from vllm.fork.conventions import conventions
from vllm.v1.structured_output import ConstraintBounds, StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend


class _ReleaseManager(StructuredOutputManager):
    def _get_backend(self, backend_name: str) -> StructuredOutputBackend:
        backend = super()._get_backend(backend_name)
        if isinstance(backend, XgrammarBackend):
            # A special token may stand for its own text, as inside a JSON string.
            backend.compiler = backend.full_vocab_compiler
        return backend

    # A token that opens a tool call also ends the reasoning. 0.30 always allows it
    # there, and starts the grammar after it.

    def _masked_reasoning_ends(self, request: Any) -> tuple[int, ...]:
        return ()

    def _get_constraint_bounds(self, *args: Any, **kwargs: Any) -> ConstraintBounds:
        start = super()._get_constraint_bounds(*args, **kwargs).constraint_start
        return ConstraintBounds(start, start)


def grammar_manager(config: VllmConfig) -> StructuredOutputManager:
    is_stock = conventions().masks_reasoning_ends
    return (StructuredOutputManager if is_stock else _ReleaseManager)(config)
