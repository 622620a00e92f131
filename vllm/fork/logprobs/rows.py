"""Logprobs that stay in arrays, and are decoded when a position is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from vllm.fork.logprobs import deferred
from vllm.logprobs import FlatLogprobs
from vllm.tokenizers import TokenizerLike
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.logprobs import LogprobsProcessor

_CONTEXT = 4  # The tokens before a position that may hold a part of its character.


@lru_cache(1)
def _texts_of(tokenizer: TokenizerLike) -> dict[int, str]:
    """Each token's text by itself, filled as tokens are met."""
    return {}


@dataclass
class LogprobRows(Sequence[Any]):
    """Reads as upstream's list of positions. A slice is a view, which costs nothing."""

    flat: FlatLogprobs
    tokenizer: TokenizerLike | None
    start: int = 0
    stop: int | None = None
    """None for a view that grows with `flat`."""

    def __len__(self) -> int:
        return (len(self.flat) if self.stop is None else self.stop) - self.start

    def __getitem__(self, index: int | slice) -> Any:
        found = range(self.start, self.start + len(self))[index]
        if isinstance(found, range):
            assert found.step == 1
            return LogprobRows(
                self.flat, self.tokenizer, found.start, found.start + len(found)
            )
        position = self.flat[found]
        if self.tokenizer is not None:
            texts = self._decode(self.tokenizer, list(position), found)
            for entry, text in zip(position.values(), texts, strict=True):
                entry.decoded_token = text
        return position or None

    def extend(self, following: "LogprobRows") -> None:
        """Upstream joins the deltas that a slow reader has left waiting."""
        if self.stop is not None:
            self.stop = following.stop

    def _decode(self, tokenizer: TokenizerLike, ids: list[int], at: int) -> list[str]:
        known = _texts_of(tokenizer)
        if new := [token_id for token_id in ids if token_id not in known]:
            known.update(
                zip(new, convert_ids_list_to_tokens(tokenizer, new), strict=True)
            )
        texts = [known[token_id] for token_id in ids]
        if not any(text.endswith("\ufffd") for text in texts):
            return texts
        before = self.flat.first_token_ids(max(at - _CONTEXT, 0), at)
        stock = LogprobsProcessor(tokenizer, None, None, None, None, None)
        return stock._verify_tokens(texts, ids, before)


class Processor(LogprobsProcessor):
    """Keeps `LogprobRows` for a request whose reply is deferred, and no other."""

    @classmethod
    def from_new_request(
        cls, tokenizer: TokenizerLike | None, request: EngineCoreRequest
    ) -> LogprobsProcessor:
        made: Any = super().from_new_request(tokenizer, request)
        if deferred.is_on():
            decoder = tokenizer if made.detokenize_sample_logprobs else None
            if made.logprobs is not None:
                made.logprobs = LogprobRows(FlatLogprobs(), decoder)
            if made.prompt_logprobs is not None:
                num_unscored = len(made.prompt_logprobs)
                made.prompt_logprobs = LogprobRows(FlatLogprobs(), tokenizer)
                empty = np.empty((num_unscored, 0), np.int32)
                made.prompt_logprobs.flat.append_rows(
                    empty, empty.astype(np.float32), np.zeros(num_unscored, np.int64)
                )
        return made

    def _append_rows(
        self,
        container: Any,
        num_logprobs: int,
        token_ids: np.ndarray,
        logprobs: np.ndarray,
        ranks: np.ndarray,
        detokenize: bool,
    ) -> None:
        if isinstance(container, LogprobRows):
            container, detokenize = container.flat, False
        super()._append_rows(
            container, num_logprobs, token_ids, logprobs, ranks, detokenize
        )
