"""One PoC step of either scheme: what the model is fed, and what becomes of its states.

In the decode scheme, a step's point is returned as the sampled token. The engine
therefore feeds it back on the device, carries it across pipeline stages and keeps it
through preemption. A token's step in the scheme follows from its position, so one code
path serves prompts, decoding, recomputation and one-pass validation. A step without
prompts runs no Python loop over its nonces.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from vllm.poc.engine.rows import Rows
from vllm.poc.engine.slots import Slots
from vllm.poc.kernels import Kernels
from vllm.poc.spans import Span, input_spans
from vllm.poc.tables import Fed, Seed

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch


class Inputs(NamedTuple):
    """The model's inputs, a row per token. A field is None if this rank needs none."""

    embeddings: torch.Tensor | None
    token_ids: torch.Tensor | None
    routes: torch.Tensor | None
    """A hash for each MoE gate, which decides the experts that it picks."""

    def first(self, num_tokens: int) -> "Inputs":
        return Inputs(*(None if x is None else x[:num_tokens] for x in self))


class Step:
    def __init__(self, slots: Slots, batch: "InputBatch", kernels: Kernels) -> None:
        self._slots, self._batch, self._kernels = slots, batch, kernels
        owners, counts = batch.idx_mapping_np, batch.num_scheduled_tokens
        self.leader = slots.nonces[int(owners[0])]
        """One nonce that stands for all, as they share a `step_key`."""
        self._starts = batch.query_start_loc_np[: len(owners)]
        self._owners = np.repeat(owners, counts)
        shifts = np.repeat(batch.num_computed_tokens_np - self._starts, counts)
        self._positions = np.arange(len(shifts)) + shifts
        # An offset is negative before the prompt's last position, which is step 0.
        self._offsets = self._positions - slots.seq_len[self._owners] + 1
        self._steps = self._offsets.clip(0, slots.max_tokens[self._owners])

    def feed(self, inputs: Inputs, vocab_size: int) -> None:
        rows = np.full((self._batch.num_tokens_after_padding, len(Fed)), -1, np.int32)
        real = rows[: len(self._owners)]
        real[:, Fed.SLOT], real[:, Fed.POSITION] = self._owners, self._positions
        if self.leader.chain:
            real[:, Fed.STEP] = self._steps
        if (embeddings := inputs.embeddings) is not None:
            self._kernels.fill_normal(embeddings, self._prompts(embeddings.shape[1]))
        table, points = self._slots.upload(rows), self._batch.input_ids
        self._kernels.feed(*inputs, table, points, self._slots.seeds, vocab_size)
        if self.leader.way.is_blank and inputs.routes is not None:
            inputs.routes.zero_()
        if self.leader.way.is_nudged and embeddings is not None:
            embeddings[:, ::4] *= 1 + torch.finfo(embeddings.dtype).eps

    def _prompts(self, width: int) -> list[Span]:
        """The parts of the nonces' prompts that lie in this step."""
        spans = []
        for index in np.flatnonzero(self._offsets[self._starts] <= 0):
            row = int(self._starts[index])
            nonce = self._slots.nonces[int(self._owners[row])]
            begin = int(self._positions[row]) * width
            end = begin + int(self._batch.num_scheduled_tokens[index]) * width
            size = nonce.seq_len * width
            spans += input_spans(nonce.input_seeds, size, begin, end, row * width)
        return spans

    def _scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the head reads, nonces' last ones first, and all claims."""
        last_rows = self._starts + self._batch.num_scheduled_tokens - 1
        claimed = self._slots.claimed[self._owners, self._steps]
        # A validator scores every step that it runs, and a miner only its newest.
        earlier = (self._offsets >= 0) & (claimed >= 0) & bool(self.leader.chain)
        earlier[last_rows] = False
        return np.concatenate([last_rows, np.flatnonzero(earlier)]), claimed

    def few_rows(self, axis: int) -> Rows | None:
        """The rows that the head will read, unless they are most of the step."""
        indices, _ = self._scored()
        if 2 * len(indices) > len(self._owners):
            return None
        uploaded = self._slots.upload(indices.astype(np.int64))
        return Rows(uploaded, self._batch.num_tokens_after_padding, axis)

    def vectors(self, hidden: torch.Tensor) -> torch.Tensor:
        """The prefill scheme's result for each nonce, if this step ends its prompt."""
        seeds = self._slots.seeds[:, Seed.PICK : Seed.PICK + self.leader.k_dim]
        return self._kernels.project(
            hidden[self._batch.logits_indices], seeds[self._batch.idx_mapping]
        )

    def points(
        self, hidden: torch.Tensor, codebook: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each nonce's next point, and all their margins so far if one of them ends."""
        slots, batch = self._slots, self._batch
        rows, claimed = self._scored()
        last_rows = rows[: len(self._starts)]
        columns = rows, self._owners[rows], self._steps[rows], claimed[rows]
        scored = slots.upload(np.stack(columns, 1, dtype=np.int32))
        tokens = self._kernels.score(
            slots.margins, hidden, scored, batch.input_ids, slots.seeds, codebook
        )[: len(last_rows)]
        max_tokens = slots.max_tokens[batch.idx_mapping_np]
        if not (self._offsets[last_rows] >= max_tokens).any():
            return tokens, None
        return tokens, slots.margins[:, : max_tokens.max() + 1][batch.idx_mapping]
