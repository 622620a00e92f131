"""Where each token starts in the text that a completion returns.

Upstream adds up the lengths of the tokens' names. But a name may be `token_id:N`, and
the text may lack a token, such as a BOS, or spell it in another way.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.fork import detokenizers, pace
from vllm.inputs import TextPrompt
from vllm.renderers import BaseRenderer, TokenizeParams
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike

_BLOCK = 128


class Walk:
    """Follows the tokens after a prompt through the text that the engine makes."""

    def __init__(
        self,
        prompt_ids: list[int] | None,
        params: SamplingParams,
        tokenizer: TokenizerLike,
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = detokenizers.following(prompt_ids, params, tokenizer)
        self.end = 0

    def piece(self, token_id: int) -> str:
        """The text that this token adds. A part of a character adds none yet."""
        self._detokenizer.output_text = ""
        self._detokenizer.update([token_id], stop_terminated=False)
        return self._detokenizer.output_text

    def take(self, token_id: int, piece: str) -> int:
        """Move past `piece`, and return the token's offset."""
        start = self.end
        self.end += len(piece)
        # Earlier bytes that made no character come out together with this token.
        if "\ufffd" in piece and piece.endswith(
            own := self._tokenizer.decode([token_id])
        ):
            return self.end - len(own)
        return start

    async def offsets(self, token_ids: Sequence[int]) -> list[int]:
        return [
            self.take(token_id, self.piece(token_id))
            async for block in pace.blocks(len(token_ids), _BLOCK)
            for token_id in token_ids[block]
        ]


async def in_prompt(
    text: str, token_ids: list[int], renderer: BaseRenderer, add_special_tokens: bool
) -> list[int]:
    if not text:
        return [0] * len(token_ids)
    tokenizer = renderer.get_tokenizer()
    walk = Walk([], SamplingParams(skip_special_tokens=False), tokenizer)
    special = set(tokenizer.all_special_ids)
    offsets, is_exact = [], True
    async for block in pace.blocks(len(token_ids), _BLOCK):
        for token_id in token_ids[block]:
            piece = walk.piece(token_id)
            if not text.startswith(piece, walk.end):
                # Tokenizers add special tokens, and some a space before the first word.
                piece = "" if token_id in special else piece.removeprefix(" ")
                is_exact &= text.startswith(piece, walk.end)
            offsets.append(min(walk.take(token_id, piece), len(text)))
    ends = [*offsets[1:3], walk.end]
    if len(offsets) > 1 and token_ids[0] == token_ids[1] and ends[0] == ends[1]:
        offsets[1] = 0  # Of two BOS, it is the first that the text lacks.
    if is_exact and walk.end == len(text):
        return offsets
    return await _by_tokenizer(text, token_ids, renderer, add_special_tokens) or offsets


async def _by_tokenizer(
    text: str, token_ids: list[int], renderer: BaseRenderer, add_special_tokens: bool
) -> list[int]:
    """For text that the tokenizer normalised. Empty if the tokenizer cannot tell."""
    params = TokenizeParams(
        max_total_tokens=None,
        add_special_tokens=add_special_tokens,
        return_token_offsets=True,
    )
    found: Any = {}
    with suppress(VLLMClientError):
        found = await renderer.tokenize_prompt_async(TextPrompt(prompt=text), params)
    if found.get("prompt_token_ids") != token_ids:
        return []
    spans = found.get("prompt_token_offsets") or []
    offsets, reached = [], 0
    async for block in pace.blocks(len(spans), _BLOCK):
        for start, end in spans[block]:
            # An added token's span is (0, 0), and a word's may leave out its space.
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
    return offsets
