"""When 0.30 constrains tool calls with a grammar, and which grammar it uses."""

import json
from typing import Any

import xgrammar

from vllm import envs
from vllm.gonka.release.body import TOOL_CHOICE_WAS_NULL
from vllm.parser.abstract_parser import DelegatingParser, Parser
from vllm.parser.glm47_moe import GLM_TURN_BOUNDARIES
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

_GLM = "glm_4_7"


class _ReleaseParser(DelegatingParser):
    @property
    def _is_glm(self) -> bool:
        parser = self.tool_parser_cls
        return parser is not None and parser.structural_tag_model == _GLM

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self._is_glm:
            # With thinking off, 0.30 applies a grammar from the first token. 0.35
            # ignores the switch for GLM-5.3 if it is `False`, but obeys a 0.
            given = kwargs.get("chat_template_kwargs") or {}
            kwargs["chat_template_kwargs"] = given | {
                switch: 0
                for switch in ("thinking", "enable_thinking")
                if given.get(switch) is False
            }
        super().__init__(*args, **kwargs)

    def is_reasoning_end(self, input_ids: list[int]) -> bool:
        if self._is_glm:  # 0.30 looks back for `</think>` past the start of the turn.
            vocab = self.model_tokenizer.get_vocab()
            turns = {vocab.get(token) for token in GLM_TURN_BOUNDARIES}
            input_ids = [token for token in input_ids if token not in turns]
        return super().is_reasoning_end(input_ids)

    def adjust_request(self, request: Any) -> Any:
        # Without `parallel_tool_calls`, 0.30 only drops the surplus calls from the
        # answer. Its grammar allows several calls, so ours must too.
        parallel, request.parallel_tool_calls = request.parallel_tool_calls, True
        request = super().adjust_request(request)
        request.parallel_tool_calls = parallel
        return request

    def _apply_structural_tag(self, request: Any) -> Any:
        if (tag := self._tag(request)) is not None:
            # On 0.30 this grammar replaces any other constraint. 0.35 allows either.
            request.response_format = None
            request.structured_outputs = StructuredOutputsParams(
                structural_tag=json.dumps(tag.model_dump())
            )
        return request

    def _tag(self, request: Any) -> xgrammar.StructuralTag | None:
        choice, parser = request.tool_choice, self.tool_parser
        if (
            parser is None
            or not request.tools
            or choice == "none"
            or TOOL_CHOICE_WAS_NULL in request.model_extra
            or (choice == "auto" and not any(t.function.strict for t in request.tools))
        ):
            return None
        # A tool that does not say whether it is strict is held to its schema.
        tools = [tool.model_copy(deep=True) for tool in request.tools]
        for tool in tools:
            tool.function.strict = tool.function.strict is not False
        if self._is_glm and envs.VLLM_ENFORCE_STRICT_TOOL_CALLING:
            # 0.35 has a grammar of its own for GLM, but 0.30 uses xgrammar's.
            plain: Any = choice if isinstance(choice, str) else choice.model_dump()
            return xgrammar.get_model_structural_tag(
                model=_GLM,
                tools=[tool.model_dump(exclude_none=True) for tool in tools],
                tool_choice=plain,
                reasoning=False,
            )
        return parser.get_structural_tag(
            request.model_copy(update={"tools": tools}),
            reasoning=False,
            strict_level=ToolStrictLevel.AUTO,
        )


def release_parser(parser: type[Parser] | None) -> type[Parser] | None:
    if parser is None or not issubclass(parser, DelegatingParser):
        return parser
    return type(parser.__name__, (parser, _ReleaseParser), {})
