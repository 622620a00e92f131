"""Render a parsed chat request as 0.30 does."""

from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.gonka.release import messages as conversations
from vllm.gonka.release import schemas
from vllm.gonka.release.tools import release_parser
from vllm.renderers import TokenizeParams
from vllm.renderers.base import HF_SERVER_OWNED_CHAT_TEMPLATE_KWARGS
from vllm.renderers.chat_utils import has_non_text_content
from vllm.renderers.deepseek_v4 import DeepseekV4Renderer
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.renderers.online_renderer import OnlineRenderer

# 0.35 takes these from the model's generation config instead.
_DEFAULTS = {
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "skip_special_tokens": True,
}
_LEAST_TEMPERATURE = 0.01


class ReleaseRenderer(OnlineRenderer):
    def __init__(self, stock: OnlineRenderer) -> None:
        """It has the settings of `stock`, which the other routes go on using."""
        super().__init__(
            stock.model_config,
            stock.renderer,
            request_logger=stock.request_logger,
            chat_template=stock.chat_template,
            chat_template_content_format=stock.chat_template_content_format,
            trust_request_chat_template=stock.trust_request_chat_template,
            trust_request_mm_kwargs=stock.trust_request_mm_kwargs,
            enable_auto_tools=stock.enable_auto_tools,
            exclude_tools_when_tool_choice_none=stock.exclude_tools_when_tool_choice_none,
            default_chat_template_kwargs=stock.default_chat_template_kwargs,
            reasoning_effort_map=stock.reasoning_effort_map,
            log_error_stack=stock.log_error_stack,
        )
        self.parser = release_parser(stock.parser)
        defaults = self.model_config.get_diff_sampling_param()
        self._default_temperature = defaults.get("temperature", 1.0)

    async def render_chat(
        self,
        request: ChatCompletionRequest,
        *,
        skip_mm_cache: bool = False,
        tok_params: TokenizeParams | None = None,
    ) -> Any:
        """A caller that gives `tok_params`, such as a replay, checks its own limits."""
        for field, default in _DEFAULTS.items():
            if getattr(request, field) is None:
                setattr(request, field, default)
        if 0 < (request.temperature or 0) < _LEAST_TEMPERATURE:
            request.temperature = _LEAST_TEMPERATURE

        limits = tok_params or request.build_tok_params(self.model_config)
        room = self.model_config.max_model_len - (limits.max_output_tokens or 0)
        if limits.truncate_prompt_tokens == -1:
            limits = replace(limits, truncate_prompt_tokens=room)
        rendered = await super().render_chat(
            request, skip_mm_cache=skip_mm_cache, tok_params=limits
        )
        if isinstance(rendered, ErrorResponse):
            return rendered
        if tok_params is None:
            _, (prompt,) = rendered
            self._check_room(limits, extract_prompt_len(self.model_config, prompt))
            self._check_choices(request)

        outputs = request.extract_structured_outputs()
        backend = self.renderer.config.structured_outputs_config.backend
        if outputs is not None and outputs.json is not None and backend == "auto":
            request.structured_outputs = schemas.adapt(outputs)
            request.response_format = None
        return rendered

    def _check_room(self, limits: TokenizeParams, num_prompt_tokens: int) -> None:
        """Refuse a request that overflows the context, where 0.35 cuts the answer."""
        context = self.model_config.max_model_len
        num_input = max(num_prompt_tokens, limits.truncate_prompt_tokens or 0)
        num_output = limits.max_output_tokens or 0
        if num_input + num_output > context:
            raise VLLMValidationError(
                f"This model's maximum context length is {context} tokens, too few for "
                f"{num_input} input tokens and {num_output} output tokens. Shorten the "
                f"prompt, or lower {limits.max_output_tokens_param}.",
                parameter="input_tokens",
            )

    def _check_choices(self, request: ChatCompletionRequest) -> None:
        temperature = request.temperature
        if temperature is None:
            temperature = self._default_temperature
        if temperature == 0 and (request.n or 1) > 1 and not request.use_beam_search:
            raise VLLMValidationError("n must be 1 at temperature 0.", parameter="n")

    async def preprocess_chat(
        self, request: Any, messages: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        # 0.35 refuses these options. On 0.30 they do nothing to a prompt of text.
        options = request.chat_template_kwargs or {}
        for option in HF_SERVER_OWNED_CHAT_TEMPLATE_KWARGS:
            options.pop(option, None)
        tools = options.get("tools")
        messages = conversations.adapt(
            messages,
            is_deepseek=type(self.renderer) is DeepseekV4Renderer,
            has_tools=bool(kwargs.get("tool_dicts") if tools is None else tools),
        )
        if not has_non_text_content(messages):
            request.mm_processor_kwargs = request.media_io_kwargs = None
        return await super().preprocess_chat(request, messages, *args, **kwargs)
