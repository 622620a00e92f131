"""/v1/chat/completions as the network audits it.

A replay's 200 is a vote on the executor and its 400 a pass, so a fault of this node
must be neither.
"""

import math
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import count
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionLogProb,
    ChatCompletionRequest,
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import RetryableRequestError, VLLMClientError
from vllm.fork.access import Access, Use
from vllm.fork.logprobs.chat import Chat
from vllm.inputs import TextPrompt
from vllm.logger import init_logger
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.parser import Parser
from vllm.renderers import TokenizeParams
from vllm.replay.service import claim, deltas, support
from vllm.replay.service.request import AuditedRequest
from vllm.tokenizers import TokenizerLike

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


async def _checked(
    results: AsyncIterator[RequestOutput],
) -> AsyncGenerator[RequestOutput, None]:
    async for result in results:
        for output in result.outputs:
            # Upstream would answer 200 with too few tokens.
            if output.finish_reason == "abort":
                raise RetryableRequestError("The replay was aborted before its end")
        yield result


async def _again(results: list[RequestOutput]) -> AsyncGenerator[RequestOutput, None]:
    for result in results:
        yield result


def _is_replay(request: ChatCompletionRequest) -> bool:
    return isinstance(request, AuditedRequest) and request.is_replay


def _wants_audit(request: ChatCompletionRequest) -> bool:
    return isinstance(request, AuditedRequest) and request.wants_audit


def _verdict(request: Any, result: RequestOutput) -> dict[str, Any]:
    """Every choice has the same tokens, so one verdict serves them all."""
    gaps = result.prompt_token_id_logprobs
    assert gaps is not None
    # A stop string may have ended the answer before its last row.
    return request._audit.verdict(gaps[: len(result.outputs[0].token_ids)])


def _naming_mode(request: Any) -> dict[str, Any]:
    return {"logprobs_mode": request.mode}


def _with_reasoning(request: ChatCompletionRequest) -> ChatCompletionRequest:
    """For the reply only: upstream hides the logprobs and ids along with the reasoning.

    The engine must get the executor's value, which decides where a grammar starts.
    """
    return request.model_copy(update={"include_reasoning": True})


class _ForgivingParser:
    """Streams plain text from the point where the executor's text breaks the parser."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._is_broken = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def parse_delta(self, delta_text: str, **kwargs: Any) -> DeltaMessage | None:
        if not self._is_broken:
            try:
                delta = self._parser.parse_delta(delta_text=delta_text, **kwargs)
                if delta is not None:
                    delta.model_dump_json()  # Finds lone surrogates.
                return delta
            except Exception as error:
                logger.warning("A replay goes on unparsed: %s", type(error).__name__)
                self._is_broken = True
        return DeltaMessage(content=delta_text)


class AuditedChat(Chat):
    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Any = None
    ) -> AsyncGenerator[str, None] | ChatCompletionResponse | ErrorResponse:
        audited = AuditedRequest.from_chat(request)
        if raw_request is not None:
            audited.take_claim(raw_request.scope)
        audited.refuse_unserved(self.model_config.logprobs_mode)
        if audited.is_replay:
            access = Access.of(self.engine_client)
            access.check(Use.REPLAY)
            audited._num_perturbations = access.num_perturbations
        return await super().create_chat_completion(audited, raw_request)

    async def _on_one_model(
        self, request: Any, results: AsyncIterator[RequestOutput]
    ) -> AsyncGenerator[RequestOutput, None]:
        """A paused replay keeps the rows that it has scored, across switches too."""
        access = Access.of(self.engine_client)
        async for result in _checked(results):
            if access.num_perturbations != request._num_perturbations:
                raise RetryableRequestError("The weights changed during the replay")
            yield result

    def _replayed(
        self, request: Any, results: AsyncIterator[RequestOutput]
    ) -> AsyncGenerator[RequestOutput, None]:
        checked = self._on_one_model(request, results)
        if request._one_pass is None:
            return checked
        return deltas.with_text(checked, request._one_pass, self.renderer.tokenizer)

    async def render_chat_request(
        self, request: ChatCompletionRequest, tok_params: TokenizeParams | None = None
    ) -> Any:
        if not isinstance(request, AuditedRequest) or not request.is_replay:
            return await super().render_chat_request(request, tok_params)
        max_model_len = self.model_config.max_model_len
        try:
            token_ids = await self._claimed_ids(request)
            claim.check_vocabulary(token_ids, self.model_config.get_vocab_size())
        except claim.BadClaim:
            # Another model's ids may well be outside this one's vocabulary.
            if wrong_model := await self._check_model(request):
                return wrong_model
            raise
        tok_params = tok_params or request.tokenize_params(self.model_config)
        request.reveal(self.model_config.max_logprobs)
        request.run_on(self.engine_client.vllm_config, len(token_ids))
        request.force(token_ids, self.renderer.get_eos_token_id(), max_model_len)
        rendered = await super().render_chat_request(request, tok_params)
        if not isinstance(rendered, ErrorResponse):
            _, (prompt,) = rendered
            request.fit(self._extract_prompt_len(prompt), max_model_len)
            await request.guess_mode()  # Last, as it reads all of the claim again.
        return rendered

    def _generate_for(self, request: Any) -> support.Generate:
        generate = self.engine_client.generate
        # An audit needs one pass, and a request may ask for it by name.
        if request._one_pass is None or request.wants_audit or request.replay_mode:
            return generate
        return support.stepping_where_needed(generate, request._num_claimed)

    async def _claimed_ids(self, request: AuditedRequest) -> list[int]:
        text = request.enforced_str
        if text in (None, "") and request.enforced_tokens is not None:
            return await claim.token_ids(request.claimed)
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
        return list(tokens["prompt_token_ids"])

    def chat_completion_stream_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[str, None]:
        if _is_replay(request):
            request = _with_reasoning(request)
            results = self._replayed(request, results)
        return super().chat_completion_stream_generator(
            request, results, *args, **kwargs
        )

    async def chat_completion_stream_generator_raw(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[ChatCompletionStreamResponse | ErrorResponse, None]:
        verdict: dict[str, Any] = {}

        async def judged(
            results: AsyncIterator[RequestOutput],
        ) -> AsyncGenerator[RequestOutput, None]:
            async for result in results:
                # A result without gaps is an error, which upstream goes on to report.
                if result.prompt_token_id_logprobs is not None:
                    verdict.update(_verdict(request, result))
                yield result

        if isinstance(request, AuditedRequest) and request._one_pass is not None:
            results = judged(results) if request.wants_audit else results
            results = deltas.token_by_token(
                results, request._one_pass, self.renderer.tokenizer
            )
        stream = super().chat_completion_stream_generator_raw
        named = _naming_mode(request) if _is_replay(request) else None
        async for chunk in stream(request, results, *args, **kwargs):
            if named and isinstance(chunk, ChatCompletionStreamResponse):
                chunk = chunk.model_copy(update=named)
            choices = getattr(chunk, "choices", ()) if verdict else ()
            if any(choice.finish_reason for choice in choices):
                chunk = chunk.model_copy(update={"audit": verdict})
            yield chunk

    def _make_parser(self, request: ChatCompletionRequest, *args: Any) -> Any:
        parser = super()._make_parser(request, *args)
        is_streamed_replay = request.stream and _is_replay(request)
        return _ForgivingParser(parser) if is_streamed_replay else parser

    async def chat_completion_full_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ChatCompletionResponse:
        respond = super().chat_completion_full_generator
        if not _is_replay(request):
            return await respond(request, results, *args, **kwargs)
        request = _with_reasoning(request)
        # Awaited here, since upstream turns a cancellation, as at shutdown, into 400.
        finished = [result async for result in self._replayed(request, results)]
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
        added = _naming_mode(request)
        if _wants_audit(request):
            added["audit"] = _verdict(request, finished[-1])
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
