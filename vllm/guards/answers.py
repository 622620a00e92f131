"""End an answer that breaks its JSON schema as an error.

A grammar may drop a keyword, or let a control character into a string. So a finished
answer is parsed, and checked against the schema. Its tokens stay those of stock vLLM.
"""

import asyncio
import json
import re
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from vllm.fork.conventions import conventions
from vllm.guards import compiling, grammar_watch, pieces, schemas
from vllm.guards.bounded import Helpers, Overrun
from vllm.guards.refusal import Refusal
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreRequest

CHECK_SECONDS = 5.0
# With these, a grammar counts or matches a string's source, and not its value.
_ON_SOURCE = re.compile(r'"(minLength|maxLength|pattern)"')

_HELPERS = Helpers()
_THREADS = ThreadPoolExecutor(max_workers=4, thread_name_prefix="schema-check")

Outputs = AsyncGenerator[RequestOutput, None]


def _is_checked(params: SamplingParams, tools: grammar_watch.ToolUse | None) -> bool:
    if not conventions().checks_answers:
        return False
    if params.trace_decode_token_ids or params.ignore_eos:
        return False
    if (outputs := params.structured_outputs) is None:
        return bool(tools and tools.strict_schemas)  # Not every parser has a grammar.
    return outputs.json is not None or bool(
        outputs.json_object or outputs.structural_tag
    )


@dataclass
class _Check:
    """One request's check."""

    engine: Any
    params: SamplingParams
    reasoning_ended: bool | None
    reasoning_parser_kwargs: dict[str, Any] | None
    tools: grammar_watch.ToolUse | None = None
    _streamed: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def _grammar_start(self, prompt: list[int], token_ids: list[int]) -> int:
        """As in the engine core. Past the end if the reasoning never ended."""
        config = self.engine.vllm_config.structured_outputs_config
        name = config.reasoning_parser
        if not name or config.enable_in_reasoning or self.reasoning_ended:
            return 0
        reasoner = ReasoningParserManager.get_reasoning_parser(name)(
            tokenizer=self.engine.renderer.tokenizer,
            **self.reasoning_parser_kwargs or {},
        )
        if self.reasoning_ended is None and reasoner.is_reasoning_end(prompt):
            return 0
        if end := reasoner.find_reasoning_end(token_ids):
            return end.offset + (not end.implicit)
        return bisect_left(
            range(len(token_ids) + 1),
            True,
            lo=1,
            key=lambda size: bool(reasoner.is_reasoning_end(prompt + token_ids[:size])),
        )

    def take(
        self, output: RequestOutput, choice: CompletionOutput
    ) -> list[pieces.Piece]:
        """What there is to check once `choice` has arrived."""
        token_ids = choice.token_ids
        if self.params.output_kind is RequestOutputKind.DELTA:
            token_ids = self._streamed[choice.index]
            token_ids += choice.token_ids
        # An answer that a limit or a stop string has cut says so itself.
        if choice.finish_reason != "stop" or isinstance(choice.stop_reason, str):
            return []
        token_ids = list(token_ids[:-1])  # The last is the token that stopped it.
        decode = self.engine.renderer.tokenizer.decode
        whole = decode(token_ids, skip_special_tokens=False)
        if (grammar := self.params.structured_outputs) is None:
            assert self.tools is not None
            return list(pieces.calls(self.tools, whole, token_ids))
        start = self._grammar_start(list(output.prompt_token_ids or ()), token_ids)
        if start > len(token_ids):
            return []
        rest = decode(token_ids[start:], skip_special_tokens=False) if start else whole
        return pieces.find(grammar, self.tools, whole, rest, token_ids)

    def _fault(self, piece: pieces.Piece) -> str | None:
        on_source = sorted(set(_ON_SOURCE.findall(json.dumps(piece.schemas))))
        try:
            value = json.loads(piece.text)
        except json.JSONDecodeError as error:
            cause = f", as a grammar allows under {' or '.join(on_source)}"
            return f"is not valid JSON{cause if on_source else ''}: {error}"
        except (ValueError, RecursionError):
            return "has a number too long, or nests too deeply, to be checked"
        # This is imported late because it loads jsonschema.
        from vllm.guards.conformance import breach

        try:
            return _HELPERS.call(CHECK_SECONDS, breach, piece.schemas, value)
        except Overrun:
            outputs = self.params.structured_outputs
            doubts = (
                schemas.unenforced(outputs, outputs._backend) if outputs else ["strict"]
            )
            if not (keywords := ", ".join(doubts or on_source)):
                return None  # The grammar vouches for it.
            return f"cannot be checked for {keywords} in {CHECK_SECONDS:g} s"

    def refusal(self, found: list[pieces.Piece]) -> Refusal | None:
        for piece in found:
            if fault := self._fault(piece):
                message = f"{piece.subject} {fault}."
                return Refusal(message, parameter="structured_outputs")
        return None


async def _checking(outputs: Outputs, check: _Check) -> Outputs:
    engine, grammar = check.engine, check.params.structured_outputs
    loop = asyncio.get_running_loop()
    is_checked = _is_checked(check.params, check.tools)
    async with aclosing(outputs):  # This aborts the other choices.
        if grammar is not None:
            tokenizer = engine.renderer.tokenizer
            await compiling.rehearse(grammar, engine.vllm_config, tokenizer)
        async for output in outputs:
            choices = output.outputs if is_checked else ()
            found = [piece for each in choices for piece in check.take(output, each)]
            if found and (
                refusal := await loop.run_in_executor(_THREADS, check.refusal, found)
            ):
                raise refusal
            yield output


def checked(generate: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """For `AsyncLLM.generate`, which every route calls."""

    @wraps(generate)
    def call(
        self: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> Outputs:
        outputs = generate(self, prompt, sampling_params, *args, **kwargs)
        has_grammar = getattr(sampling_params, "structured_outputs", None)
        tools = grammar_watch.tool_use()
        if not (has_grammar or tools) or isinstance(prompt, AsyncGenerator):
            return outputs
        reasoning = kwargs.get("reasoning_ended"), kwargs.get("reasoning_parser_kwargs")
        check = _Check(self, sampling_params, *reasoning, tools)
        return _checking(outputs, check)

    return call


class OfflineChecks:
    """For the offline `LLM`, where an exception would lose the call's other answers."""

    def __init__(self, engine: Any) -> None:
        # Not the engine itself, which shuts down when its last reference goes.
        self._engine = weakref.proxy(engine)
        self._checks: dict[str | None, _Check] = {}

    @staticmethod
    def of(engine: object) -> "OfflineChecks":
        if "answer_checks" not in vars(engine):
            vars(engine)["answer_checks"] = OfflineChecks(engine)
        return vars(engine)["answer_checks"]

    def expect(self, request: EngineCoreRequest) -> None:
        self._checks.pop(request.external_req_id, None)
        if (params := request.sampling_params) and _is_checked(params, None):
            reasoning = request.reasoning_ended, request.reasoning_parser_kwargs
            check = _Check(self._engine, params, *reasoning)
            self._checks[request.external_req_id] = check

    def mark(self, outputs: list[Any]) -> list[Any]:
        for output in outputs:
            if (check := self._checks.get(output.request_id)) is None:
                continue
            for choice in output.outputs:
                if refusal := check.refusal(check.take(output, choice)):
                    choice.finish_reason, choice.stop_reason = "error", str(refusal)
            if output.finished:
                del self._checks[output.request_id]
        if not self._engine.output_processor.has_unfinished_requests():
            self._checks.clear()  # What is left was aborted.
        return outputs
