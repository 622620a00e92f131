"""The handler of /v1/completions, with deferred logprobs and offsets into the text.

Upstream builds the reply as if no logprobs had been asked for, and they are added here.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from copy import copy
from functools import partial
from itertools import compress
from typing import Any

from pydantic_core import to_json

from vllm.entrypoints.openai.completion.protocol import (
    CompletionLogProbs,
    CompletionRequest,
    CompletionResponse,
)
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.fork import pace
from vllm.fork.logprobs import deferred, offsets, stand_ins
from vllm.inputs import EngineInput
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import BaseRenderer
from vllm.renderers.inputs.preprocess import extract_prompt_components
from vllm.sampling_params import SamplingParams

_NO_LOGPROBS = '"logprobs":null'  # Inside a string, the quotes would be escaped.


def _stand_in(key: int) -> CompletionLogProbs:
    return CompletionLogProbs(text_offset=[key])


class _Choice:
    """Writes one choice's logprobs: whole, or for each of its deltas in order."""

    def __init__(
        self,
        create: Callable[..., CompletionLogProbs],
        renderer: BaseRenderer,
        request: CompletionRequest,
        skips_special: bool,
        first: RequestOutput,
        echo_mask: list[bool] | None,
    ) -> None:
        self._create, self._renderer, self._request = create, renderer, request
        self._first, self._echo_mask = first, echo_mask
        self._must_echo = bool(request.echo)
        self._num_chars = self._last_offset = 0
        self._walk: offsets.Walk | None = None
        if renderer.tokenizer is not None:
            params = SamplingParams(
                skip_special_tokens=skips_special,
                spaces_between_special_tokens=request.spaces_between_special_tokens,
            )
            self._walk = offsets.Walk(
                first.prompt_token_ids, params, renderer.tokenizer
            )

    async def write(self, output: CompletionOutput) -> deferred.Writer:
        columns: dict[str, list[bytes]] = {
            name: [] for name in CompletionLogProbs.model_fields
        }

        async def add(
            ids: Sequence[int], starts: list[int], read: Callable[[slice], Any]
        ) -> None:
            async for block in pace.blocks(len(ids), deferred.BLOCK):
                made = self._create(ids[block], read(block))
                made.text_offset = starts[block]
                for name, pieces in columns.items():
                    pieces.append(to_json(getattr(made, name))[1:-1])

        is_echo, self._must_echo = self._must_echo, False
        if is_echo:
            await add(*await self._echo())
        if not (is_echo and self._request.max_tokens == 0):
            positions = output.logprobs or []
            await add(
                output.token_ids, await self._offsets(output), positions.__getitem__
            )

        for index, (name, pieces) in enumerate(columns.items()):
            yield b'%s"%s":[' % (b"," if index else b"{", name.encode())
            async for block in pace.blocks(len(pieces), deferred.BLOCK):
                yield b"," * bool(block.start) + b",".join(pieces[block])
            yield b"]"
        yield b"}"

    async def _echo(self) -> tuple[list[int], list[int], Callable[[slice], Any]]:
        ids = self._first.prompt_token_ids or []
        shown: Sequence[int] = range(len(ids))
        text = "" if self._request.return_token_ids else self._first.prompt or ""
        if self._echo_mask is not None and not self._request.return_token_ids:
            mask = self._echo_mask + [True] * (len(ids) - len(self._echo_mask))
            ids, shown = list(compress(ids, mask)), list(compress(shown, mask))
        # A request that was aborted has fewer of these than tokens.
        scored = self._first.prompt_logprobs or []

        def read(block: slice) -> Any:
            return [scored[i] if i < len(scored) else None for i in shown[block]]

        self._num_chars = len(text)
        if self._walk is not None:
            self._walk.end = len(text)
        adds_special = self._request.add_special_tokens
        return (
            ids,
            await offsets.in_prompt(text, ids, self._renderer, adds_special),
            read,
        )

    async def _offsets(self, output: CompletionOutput) -> list[int]:
        if self._walk is None:
            return [0] * len(output.token_ids)
        found = await self._walk.offsets(output.token_ids)
        self._num_chars += len(output.text)
        if output.finished():
            # A stop string's tokens are reported, though its text is not.
            end = max(self._num_chars, self._last_offset)
            found = [min(offset, end) for offset in found]
        self._last_offset = found[-1] if found else self._last_offset
        return found


def _without_logprobs(request: CompletionRequest) -> CompletionRequest:
    return request.model_copy(update={"logprobs": None})


class Completions(OpenAIServingCompletion):
    def _adds_logprobs(self, request: CompletionRequest) -> bool:
        as_ids = request.return_tokens_as_token_ids
        # If the tokens can have no names, upstream refuses the request.
        has_names = self.renderer.tokenizer is not None or (
            self.return_tokens_as_token_ids if as_ids is None else as_ids
        )
        return request.logprobs is not None and has_names and deferred.is_on()

    def _choice(
        self, request: CompletionRequest, first: RequestOutput, echo_mask: Any
    ) -> _Choice:
        create = partial(
            self._create_completion_logprobs,
            num_output_top_logprobs=request.logprobs or 0,
            tokenizer=self.renderer.tokenizer,
            logprob_token_ids=request.logprob_token_ids,
            return_as_token_id=request.return_tokens_as_token_ids,
        )
        if (skips_special := request.skip_special_tokens) is None:
            skips_special = self.default_sampling_params.get(
                "skip_special_tokens", True
            )
        return _Choice(create, self.renderer, request, skips_special, first, echo_mask)

    def request_output_to_completion_response(
        self,
        results: list[RequestOutput],
        request: CompletionRequest,
        *args: Any,
        prompt_echo_masks: Any = None,
    ) -> CompletionResponse:
        respond = super().request_output_to_completion_response
        adds = self._adds_logprobs(request)
        if request.logprobs is not None and not adds:
            return respond(results, request, *args, prompt_echo_masks=prompt_echo_masks)
        bare = [copy(result) for result in results]
        for result in bare:
            result.prompt_logprobs = None
        response = respond(bare, _without_logprobs(request), *args)
        choices = iter(response.choices)
        for index, result in enumerate(results):
            mask = prompt_echo_masks and prompt_echo_masks[index]
            for output, choice in zip(result.outputs, choices, strict=False):
                choice.prompt_logprobs = stand_ins.for_prompt(result.prompt_logprobs)
                if adds:
                    writer = self._choice(request, result, mask).write(output)
                    choice.logprobs = deferred.later(_stand_in, writer)
        return response

    async def completion_stream_generator(  # type: ignore[override]
        self,
        request: CompletionRequest,
        inputs: list[EngineInput],
        results: AsyncIterator[tuple[int, RequestOutput]],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[str, None]:
        choices: dict[tuple[int, int], _Choice] = {}
        firsts: dict[int, RequestOutput] = {}
        writers: list[deferred.Writer] = []

        async def one_by_one() -> AsyncIterator[tuple[int, RequestOutput]]:
            """So that each chunk is known to come from the last output."""
            async for index, result in results:
                if index not in firsts:
                    firsts[index] = first = copy(result)
                    if first.prompt is None:
                        parts = extract_prompt_components(
                            self.model_config, inputs[index]
                        )
                        first.prompt = parts.text
                for output in result.outputs:
                    if (key := (index, output.index)) not in choices:
                        mask = inputs[index].get("prompt_echo_mask")
                        choices[key] = self._choice(request, firsts[index], mask)
                    writers[:] = [choices[key].write(output)]
                    part = copy(result)
                    part.outputs = [output]
                    yield index, part

        stream = super().completion_stream_generator
        if self._adds_logprobs(request):
            chunks = stream(
                _without_logprobs(request), inputs, one_by_one(), *args, **kwargs
            )
        else:
            chunks = stream(request, inputs, results, *args, **kwargs)
        async for chunk in chunks:
            if writers and _NO_LOGPROBS in chunk:
                stand_in = deferred.later(_stand_in, writers.pop()).model_dump_json()
                chunk = chunk.replace(_NO_LOGPROBS, f'"logprobs":{stand_in}', 1)
            yield chunk
