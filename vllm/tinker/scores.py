"""Logprobs of a prompt: what to ask the engine for, and how to read its reply.

Row r of a prompt is the model's prediction of token r + 1. The engine scores every row
from one start on, and may take the rows before it from the prefix cache.
"""

from itertools import pairwise

import numpy as np

from vllm.tinker.errors import NaNError
from vllm.tinker.schemas import Json, SampleRequest, TokenMatrix

FLOOR = -9999.0  # JSON has no minus infinity; upstream's routes write this instead.


class _Targets:
    """Tokens to score in each row, from a dense or sparse matrix where -1 is none."""

    def __init__(self, matrix: TokenMatrix) -> None:
        self._matrix = matrix
        num_rows, width = matrix.shape
        ids = np.array(matrix.data)
        self._cells = np.flatnonzero(ids >= 0)
        self._ids = ids[self._cells]
        if (starts := matrix.sparse_crow_indices) is None:
            self._rows = self._cells // width
        else:
            self._rows = np.searchsorted(starts, self._cells, side="right") - 1
        # Row r's ids are `_ids[_bounds[r] : _bounds[r + 1]]`.
        self._bounds = np.searchsorted(self._rows, np.arange(num_rows + 1))

    @property
    def first_row(self) -> int:
        """The first that names a token."""
        return int(self._rows[0])

    def rows_from(self, start: int) -> list[list[int]]:
        ids = self._ids.tolist()
        return [ids[a:b] for a, b in pairwise(self._bounds[start:].tolist())]

    def result(self, scores: np.ndarray, start: int) -> Json:
        """The engine's scores for `rows_from(start)`, laid out as the request was."""
        if np.isnan(scores).any():
            raise NaNError
        columns = np.arange(len(self._ids)) - self._bounds[self._rows]
        data = np.zeros(len(self._matrix.data), np.float32)
        data[self._cells] = np.fmax(scores[self._rows - start, columns], FLOOR)
        layout = self._matrix.model_dump(exclude={"data"}, exclude_none=True)
        return layout | {"dtype": "float32", "data": data.tolist()}


class PromptScores:
    def __init__(self, request: SampleRequest) -> None:
        self._request = request
        matrix = request.target_prompt_logprobs
        self._targets = None if matrix is None else _Targets(matrix)
        num_rows = request.prompt.num_tokens - 1
        # The first row whose own token, or whose top k, the request wants.
        self._first_row: int | None = None
        if request.wants_prompt_logprobs or request.topk_prompt_logprobs:
            self._first_row = num_rows - (request.prompt_logprobs_last_n or num_rows)
        firsts = (self._first_row, self._targets.first_row if self._targets else None)
        self._start = min((row for row in firsts if row is not None), default=0)

    def params(self) -> Json:
        """The engine's sampling parameters, or none if there is nothing to score."""
        params: Json = {}
        if self._first_row is not None:
            params["prompt_logprobs"] = self._request.topk_prompt_logprobs
        if self._targets:
            params["prompt_logprob_token_ids"] = self._targets.rows_from(self._start)
        if self._start:
            params["prompt_logprob_start"] = self._start
            params["skip_reading_prefix_cache"] = False
        return params

    @property
    def num_unscored(self) -> int:
        """The leading tokens that get no logprobs, if the others get any."""
        return (self._first_row or 0) + 1

    def of_targets(self, scores: np.ndarray | None) -> Json:
        if self._targets is None or scores is None:
            return {}
        return {"target_prompt_logprobs": self._targets.result(scores, self._start)}
