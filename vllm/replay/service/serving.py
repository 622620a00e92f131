"""/v1/chat/completions with replays, and with logprobs as the network reads them."""

import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from pydantic import PrivateAttr

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionLogProb,
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.openai.chat_completion.stream_processor import (
    ChatStreamProcessor,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import VLLMClientError
from vllm.fork.access import Access, Use
from vllm.fork.logprobs.chat import Chat
from vllm.inputs import TextPrompt
from vllm.logger import init_logger
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.renderers import TokenizeParams
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.replay.service import claim, deltas, planning, running
from vllm.replay.service.request import (
    DEFAULT_MODE,
    ReplayRequest,
    check_ordinary,
    is_replay,
    named_mode,
)
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.replay import ChatPlan

logger = init_logger(__name__)


def with_lowest_masked_ids(logprobs: dict[int, Logprob]) -> dict[int, Logprob]:
    """Name the masked entries after the sampled one 0, 1, 2 and so on.

    They tie, so the ids that top-k finds vary with the device and the batch.
    Validators expect the lowest, and tell the mode by them.
    """
    kept = {
        token_id: entry
        for index, (token_id, entry) in enumerate(logprobs.items())
        if index == 0 or entry.logprob != -math.inf
    }
    for token_id in count():
        if len(kept) == len(logprobs):
            break
        kept.setdefault(token_id, Logprob(-math.inf))
    return kept


class PlannedRequest(ReplayRequest):
    """Upstream hands the request, and nothing else, from rendering to the reply."""

    _replay: planning.Replay = PrivateAttr()

    def to_sampling_params(self, *_: Any, **__: Any) -> SamplingParams:
        return self._replay.params


async def _again(results: list[RequestOutput]) -> AsyncGenerator[RequestOutput, None]:
    for result in results:
        yield result


def _verdict(replay: planning.Replay, result: Any) -> dict[str, Any]:
    """The reply's `audit`, if it has one. Every choice has the same tokens."""
    # A result without gaps is an error, which upstream goes on to report.
    if replay.audit is None or result.result is None:
        return {}
    return {"audit": replay.audit.verdict(result.result.gaps, result.outputs[0])}


def _with_reasoning(request: ChatCompletionRequest) -> ChatCompletionRequest:
    """For the reply only: upstream hides the logprobs and ids along with the reasoning.

    The engine must get the executor's value, which decides where a grammar starts.
    """
    return request.model_copy(update={"include_reasoning": True})


class _Forgiving:
    """Gives plain text from the point where the executor's text breaks `parse`."""

    def __init__(self, parse: Callable[..., DeltaMessage | None]) -> None:
        self._parse = parse
        self._is_broken = False

    def __call__(self, delta_text: str, **kwargs: Any) -> DeltaMessage | None:
        if not self._is_broken:
            try:
                delta = self._parse(delta_text=delta_text, **kwargs)
                if delta is not None:
                    delta.model_dump_json()  # Finds lone surrogates.
                return delta
            except Exception as error:
                logger.warning("A replay goes on unparsed: %s", type(error).__name__)
                self._is_broken = True
        return DeltaMessage(content=delta_text)


class StreamProcessor(ChatStreamProcessor):
    parse_delta: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.parse_delta is not None and isinstance(self.request, PlannedRequest):
            self.parse_delta = _Forgiving(self.parse_delta)


class ReplayChat(Chat):
    stream_processor_cls = StreamProcessor

    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Any = None
    ) -> AsyncGenerator[str, None] | ChatCompletionResponse | ErrorResponse:
        if is_replay(request):
            unread = raw_request.scope.get(claim.UNREAD) if raw_request else None
            request = PlannedRequest.of(request, unread, self.model_config.max_logprobs)
        else:
            check_ordinary(request, self.model_config.logprobs_mode)
        return await super().create_chat_completion(request, raw_request)

    async def render_chat_request(
        self, request: ChatCompletionRequest, tok_params: TokenizeParams | None = None
    ) -> Any:
        if not isinstance(request, PlannedRequest):
            return await super().render_chat_request(request, tok_params)
        access = Access.of(self.engine_client)
        access.check(Use.REPLAY)
        num_perturbations = access.num_perturbations
        try:
            claimed = await self._claimed_ids(request)
            claim.check_vocabulary(claimed, self.model_config.get_vocab_size())
        except claim.BadClaim:
            # Another model's ids may well be outside this one's vocabulary.
            if wrong_model := await self._check_model(request):
                return wrong_model
            raise
        tok_params = tok_params or request.tokenize_params(self.model_config)
        rendered = await super().render_chat_request(request, tok_params)
        if not isinstance(rendered, ErrorResponse):
            _, (prompt,) = rendered
            setting = self._setting(request, prompt, num_perturbations)
            request._replay = await planning.plan(request, claimed, setting)
        return rendered

    def _setting(
        self, request: ReplayRequest, prompt: Any, num_perturbations: int
    ) -> planning.Setting:
        num_prompt_tokens = extract_prompt_len(self.model_config, prompt)
        return planning.Setting(
            config=self.engine_client.vllm_config,
            default_params=self.default_sampling_params,
            eos_token_id=self.renderer.get_eos_token_id(),
            num_prompt_tokens=num_prompt_tokens,
            max_tokens=get_max_tokens(
                self.model_config.max_model_len,
                request.limit,
                num_prompt_tokens,
                self.default_sampling_params,
                self.override_max_tokens,
            ),
            num_perturbations=num_perturbations,
        )

    def _generate_for(self, request: ChatCompletionRequest) -> Callable[..., Any]:
        engine = self.engine_client
        if isinstance(request, PlannedRequest):
            return partial(running.generate, engine, request._replay)
        plan = ChatPlan(named_mode(request) or DEFAULT_MODE)

        def generate(prompt: Any, *args: Any, **kwargs: Any) -> Any:
            return engine.generate(plan.on(prompt), *args, **kwargs)

        return generate

    async def _claimed_ids(self, request: ReplayRequest) -> np.ndarray:
        text = request.enforced_str
        if text in (None, "") and request.enforced_tokens is not None:
            context = self.model_config.max_model_len
            if request.limit is not None and request.limit < context:
                return await claim.token_ids(request.enforced_tokens)
            # So many leave no room for a prompt, and are refused whatever follows.
            return await claim.token_ids(request.enforced_tokens, most=context)
        if not isinstance(text, str):
            raise claim.BadClaim("enforced_str must be a string")
        params = TokenizeParams(
            max_total_tokens=self.model_config.max_model_len, add_special_tokens=False
        )
        try:
            text.encode()
            tokens: Any = await self.renderer.tokenize_prompt_async(
                TextPrompt(prompt=text), params
            )
        except UnicodeEncodeError:
            raise claim.BadClaim("enforced_str is not valid Unicode") from None
        except VLLMClientError:
            raise claim.CannotRunHere(
                f"enforced_str exceeds the context of {params.max_total_tokens} tokens"
            ) from None
        return np.array(tokens["prompt_token_ids"], np.int64)

    async def chat_completion_stream_generator_raw(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]:
        stream = super().chat_completion_stream_generator_raw
        if not isinstance(request, PlannedRequest):
            async for chunk in stream(request, results, *args, **kwargs):
                yield chunk
            return
        replay = request._replay
        verdict: dict[str, Any] = {}

        async def judged(results: AsyncIterator[RequestOutput]) -> running.Results:
            async for result in results:
                verdict.update(_verdict(replay, result))
                yield result

        if replay.in_one_pass:
            tokenizer = self.renderer.tokenizer
            results = deltas.token_by_token(judged(results), replay.params, tokenizer)
        async for chunk in stream(_with_reasoning(request), results, *args, **kwargs):
            if isinstance(chunk, ChatCompletionStreamResponse):
                is_last = any(choice.finish_reason for choice in chunk.choices)
                added = {"logprobs_mode": replay.mode} | (verdict if is_last else {})
                chunk = chunk.model_copy(update=added)
            yield chunk

    async def chat_completion_full_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ChatCompletionResponse:
        respond = super().chat_completion_full_generator
        if not isinstance(request, PlannedRequest):
            return await respond(request, results, *args, **kwargs)
        replay, request = request._replay, _with_reasoning(request)
        # Awaited here, since upstream turns a cancellation, as at shutdown, into 400.
        finished = [result async for result in results]
        try:
            response = await respond(request, _again(finished), *args, **kwargs)
            if isinstance(response, ChatCompletionResponse):
                for choice in response.choices:
                    choice.message.model_dump_json()  # Finds lone surrogates.
        except Exception as error:
            # The executor chose this text, and a parser's ValueError would be a 400.
            logger.warning("A replay is returned unparsed: %s", type(error).__name__)
            kwargs["parser"] = None
            response = await respond(request, _again(finished), *args, **kwargs)
        if not isinstance(response, ChatCompletionResponse):
            return response
        added = {"logprobs_mode": replay.mode} | _verdict(replay, finished[-1])
        return response.model_copy(update=added)

    @staticmethod
    def _get_decoded_token(
        logprob: Logprob,
        token_id: int,
        tokenizer: TokenizerLike | None,
        return_as_token_id: bool = False,
    ) -> str:
        return str(token_id)

    def _get_top_logprobs(
        self,
        logprobs: dict[int, Logprob],
        top_logprobs: int | None,
        tokenizer: TokenizerLike | None,
        should_return_as_token_id: bool,
        return_all: bool = False,
    ) -> list[ChatCompletionLogProb]:
        if not return_all:  # Else the request named the ids.
            logprobs = with_lowest_masked_ids(logprobs)
        return super()._get_top_logprobs(
            logprobs, top_logprobs, tokenizer, should_return_as_token_id, return_all
        )
