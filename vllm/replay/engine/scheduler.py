"""To the scheduler, a one-pass replay is a request that resumes before its last token.

It arrives with all of the answer but that token as its output, so upstream prefills,
chunks and preempts it as any other. Each step scores the answer's rows that it
computes, and the step that forces the last token returns them all.
"""

from typing import Any

import numpy as np

from vllm.replay.engine.answer import Answer
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

# A mask takes 25 kB at a vocabulary of 200,000, and the core makes them one by one.
_MASKS_PER_STEP = 2048


def with_replays(scheduler_class: type) -> type:
    if not issubclass(scheduler_class, Scheduler):
        return scheduler_class
    return type(scheduler_class.__name__, (OnePass, scheduler_class), {})


class OnePass(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._answers: dict[str, Answer] = {}
        # The positions that the latest step computes for each replay in it.
        self._chunks: dict[str, range] = {}
        self._num_step_masks = 0
        super().__init__(*args, **kwargs)
        # A hybrid model's chunks end where its blocks do, so a block must fit.
        self._max_step_masks = max(_MASKS_PER_STEP, self.cache_config.block_size)

    def add_request(self, request: Request) -> None:
        if (replay := request.chat_plan.replay) and replay.in_one_pass:
            answer = Answer(request, self.max_model_len)
            self._answers[request.request_id] = answer
            request.append_output_token_ids(answer.token_ids[:-1])
            request.max_tokens = len(answer.token_ids)
            self._limit_cache_hit(request, answer)
        super().add_request(request)

    @staticmethod
    def _limit_cache_hit(request: Request, answer: Answer) -> None:
        if request.get_prefix_cache_hit_limit() is None:
            request.prefix_cache_hit_limit = answer.next_position

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        self._answers.pop(request.request_id, None)
        return super()._free_request(request, delay_free_blocks)

    def _within_mask_limit(self, request: Request, start: int, num_tokens: int) -> int:
        answer = self._answers.get(request.request_id)
        if answer is None or not answer.needs_masks:
            return num_tokens
        room = self._max_step_masks - self._num_step_masks
        if answer.num_rows_before(start + num_tokens) <= room:
            return num_tokens
        return answer.next_position + room - start

    def _mamba_block_aligned_split(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        """A chunk must be shortened before upstream aligns it, not after."""
        hits = num_new_local_computed_tokens, num_external_computed_tokens
        start = request.num_computed_tokens + sum(hits)
        num_new_tokens = self._within_mask_limit(request, start, num_new_tokens)
        return super()._mamba_block_aligned_split(request, num_new_tokens, *hits)

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """Upstream's last word on the size of each chunk."""
        start = num_computed_tokens
        num_new_tokens = self._within_mask_limit(request, start, num_new_tokens)
        size = super()._reserve_prefill_lookahead(request, start, num_new_tokens)
        if (answer := self._answers.get(request.request_id)) and answer.needs_masks:
            self._num_step_masks += answer.num_rows_before(start + size)
        return size

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        self._num_step_masks, self._chunks = 0, {}
        sizes = scheduler_output.num_scheduled_tokens
        for name in self._answers.keys() & sizes.keys():
            request = self.requests[name]
            # Upstream has waited for the grammar to compile. The answer walks it.
            request.structured_output_request = None
            start = request.num_computed_tokens
            self._chunks[name] = range(start, start + sizes[name])
        super()._update_after_schedule(scheduler_output)

    def get_grammar_bitmask(
        self, scheduler_output: SchedulerOutput
    ) -> GrammarOutput | None:
        """This runs beside the forward pass, so the rows' masks are made here too."""
        replays = {}
        # Sorted, so that every rank's scheduler asks for the same tiles of logits.
        for name, chunk in sorted(self._chunks.items()):
            answer = self._answers.get(name)
            if answer and (rows := answer.take(chunk, self.structured_output_manager)):
                replays[name] = rows
                self._limit_cache_hit(self.requests[name], answer)
        # After the walks, as they use the buffer that this returns.
        output = super().get_grammar_bitmask(scheduler_output)
        if replays:
            output = output or GrammarOutput([], np.empty((0, 0), np.int32))
            output.replays = replays
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        names = self._answers.keys() & scheduler_output.num_scheduled_tokens.keys()
        answers = {name: self._answers[name] for name in names}
        results = model_runner_output.results
        scored = results.replays if results and results.replays else {}
        for name in names & scored.keys():
            answers[name].scores.append(scored[name])
        replies = super().update_from_output(scheduler_output, model_runner_output)
        for reply in replies.values() if answers else ():
            for output in reply.outputs:
                if output.new_token_ids and output.request_id in answers:
                    answers[output.request_id].fill(output)
        return replies
