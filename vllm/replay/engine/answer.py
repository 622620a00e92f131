"""In the engine core: one replay's answer, from its arrival to its result."""

import numpy as np

from vllm.replay.engine.rows import Masks, TokenRun
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request
from vllm.v1.results import ReplayResult, ReplayScores
from vllm.v1.structured_output import StructuredOutputManager


def _stand_in(request: Request) -> Request:
    """A copy that upstream's checks can be shown one token at a time."""
    prompt = list(request.all_token_ids)
    params, plan = request.sampling_params, request.chat_plan
    return Request(request.request_id, prompt, params, None, chat_plan=plan)


class Answer:
    """Each row is scored once, in order, however often the request is preempted."""

    def __init__(self, request: Request, max_model_len: int) -> None:
        assert request.sampling_params is not None
        self._params, self._plan = request.sampling_params, request.chat_plan
        self._first_position = request.num_prompt_tokens - 1
        self._num_taken = 0
        self.scores: list[ReplayScores[np.ndarray]] = []

        stepped = _stand_in(request)
        for token_id in self._params.trace_decode_token_ids or ():
            stepped.append_output_token_ids(token_id)
            if check_stop(stepped, max_model_len):
                break
        self.token_ids = list(stepped.output_token_ids)
        self._ending = stepped.get_finished_reason(), stepped.stop_reason

        self._walker: Request | None = None
        if request.use_structured_output:
            self._walker = _stand_in(request)
            self._walker.structured_output_request = request.structured_output_request

    @property
    def next_position(self) -> int:
        """That of the first row that is not scored yet."""
        return self._first_position + self._num_taken

    def num_rows_before(self, end: int) -> int:
        num_left = len(self.token_ids) - self._num_taken
        return min(max(end - self.next_position, 0), num_left)

    @property
    def needs_masks(self) -> bool:
        """A grammar is switched off once it rejects a token."""
        return self._walker is not None and self._walker.use_structured_output

    def take(self, chunk: range, grammars: StructuredOutputManager) -> TokenRun | None:
        """The new rows among the positions that a step computes."""
        if not (num_rows := self.num_rows_before(chunk.stop)):
            return None
        assert chunk.start <= self.next_position, "the cache gave rows to score"
        token_ids = self.token_ids[self._num_taken : self._num_taken + num_rows]
        assert self._plan.replay is not None
        rows = TokenRun(
            token_ids,
            first_index=self._num_taken,
            first_position=self.next_position,
            offset=self.next_position - chunk.start,
            masks=self._walk(token_ids, grammars) if self.needs_masks else None,
            is_processed=self._plan.logprobs_mode == "processed_logprobs",
            num_logprobs=self._params.logprobs or 0,
            audit_seed=self._plan.replay.audit_seed,
        )
        self._num_taken += num_rows
        return rows

    def _walk(self, token_ids: list[int], grammars: StructuredOutputManager) -> Masks:
        """Make the calls that stepping would, so that reasoning gates the same rows."""
        assert self._walker is not None
        name, requests = (
            self._walker.request_id,
            {self._walker.request_id: self._walker},
        )
        index_of_mask: dict[bytes, int] = {}
        indices, mask = [], b""
        for token_id in token_ids:
            if self.needs_masks:
                filled = grammars.grammar_bitmask(requests, [name], {})
                assert filled is not None
                mask = filled[0].tobytes()
                self._walker.append_output_token_ids(token_id)
                grammars.accept_tokens(self._walker, [token_id])
            else:
                mask = b"\xff" * len(mask)
            indices.append(index_of_mask.setdefault(mask, len(index_of_mask)))
        distinct = np.stack([np.frombuffer(each, np.uint8) for each in index_of_mask])
        return Masks(distinct, np.array(indices))

    def fill(self, output: EngineCoreOutput) -> None:
        """Turn the output of the last token into that of the whole answer."""
        output.new_token_ids = self.token_ids
        output.finish_reason, output.stop_reason = self._ending
        *columns, gaps = zip(*self.scores, strict=True)
        token_ids, logprobs, ranks = map(np.concatenate, columns)
        output.new_logprobs = LogprobsLists(token_ids, logprobs, ranks)
        if gaps[0] is not None:
            output.result = ReplayResult(np.concatenate(gaps))
