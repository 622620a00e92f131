"""A step of the decode scheme in plain torch.

The engine runs `step.Step`, which works from tables and fused kernels. The tests
compare it with this simpler form, which works from the nonces' parameters directly.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vllm.poc import chain
from vllm.poc.chain import NOT_FINITE, Salt
from vllm.poc.gpu_random import mix
from vllm.poc.kernels import Kernels
from vllm.poc.kernels.twins import ROWS_SCORED_AT_ONCE
from vllm.v1.nonce import NonceParams

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch


class DecodeStep:
    """What the host knows of each row. The points themselves stay on the device."""

    def __init__(
        self,
        nonces: Sequence[NonceParams],
        batch: "InputBatch",
        upload: Callable[[Any], torch.Tensor],
    ) -> None:
        self._batch, self._upload = batch, upload
        self._chains = [nonce.chain for nonce in nonces if nonce.chain]
        self._base, self._first_pick, seq_len, self._max_tokens, validating = np.array(
            [
                (
                    n.input_seeds[0],
                    n.pick_seed,
                    n.seq_len,
                    c.max_tokens,
                    bool(c.claimed),
                )
                for n, c in zip(nonces, self._chains, strict=True)
            ]
        ).T
        counts = batch.num_scheduled_tokens
        starts = batch.query_start_loc_np[: len(nonces)]
        self._owners = owners = np.repeat(np.arange(len(nonces)), counts)
        shifts = batch.num_computed_tokens_np - starts - seq_len + 1
        # An offset is negative before the prompt's last position, which is step 0.
        offsets = np.arange(len(owners)) + shifts[owners]
        self._steps = offsets.clip(0, self._max_tokens[owners])
        self._last_rows = starts + counts - 1
        self._ending = offsets[self._last_rows] >= self._max_tokens
        self._scored = (offsets >= 0) & (validating[owners] > 0)
        self._scored[self._last_rows] = True

    def _columns(self, rows: np.ndarray, *more: np.ndarray) -> Sequence[torch.Tensor]:
        """The rows, their base seeds, their steps and `more`, in one copy."""
        base = self._base[self._owners[rows]]
        return self._upload(np.stack([rows, base, self._steps[rows], *more])).unbind()

    def _fed_rows(self, salt: Salt) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows past their prompts, and their seeds."""
        rows, base, steps = self._columns(np.flatnonzero(self._steps))
        return rows, chain.step_seeds(base, self._batch.input_ids[rows], steps, salt)

    def fill_inputs(self, embeddings: torch.Tensor, kernels: Kernels) -> None:
        if self._steps.any():
            kernels.fill_rows(embeddings, *self._fed_rows(Salt.INPUT))

    def fill_token_ids(self, ids: torch.Tensor, vocab_size: int) -> None:
        if self._steps.any():
            rows, seeds = self._fed_rows(Salt.TOKEN)
            ids[rows] = (mix(torch.zeros_like(seeds), seeds) % vocab_size).to(ids.dtype)

    def route_hashes(self, stage: int) -> torch.Tensor:
        """The routing hashes, `[tokens, gates]`, of this pipeline stage's gates."""
        raw = b"".join(each.route_seeds[stage] for each in self._chains)
        seeds = np.frombuffer(raw, np.uint32).reshape(len(self._chains), -1)
        rows = np.zeros((2, self._batch.num_tokens_after_padding), np.int64)
        rows[:, : len(self._owners)] = self._owners, self._steps
        owners, steps = self._upload(rows)
        return mix(steps.unsqueeze(-1), self._upload(seeds.astype(np.int64))[owners])

    def _claimed(self, rows: np.ndarray) -> np.ndarray:
        """The prover's point for each row, or -1 for a miner's."""
        claims = [each.claimed for each in self._chains]
        lengths = np.array([len(claim) for claim in claims])
        points = np.frombuffer(b"".join([*claims, b"\xff"]), np.int8)
        owners = self._owners[rows]
        indices = (lengths.cumsum() - lengths)[owners] + self._steps[rows]
        return points[np.where(lengths[owners], indices, -1)]

    def sample(
        self, hidden: torch.Tensor, codebook: torch.Tensor, margins: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each nonce's next token, and all their margins so far if one of them ends.

        `margins` is `[request slots, steps]`, and collects a nonce's chunks. A
        preempted nonce starts again from position 0, so it fills its new slot whole.
        """
        scored = np.flatnonzero(self._scored)
        owners = self._owners[scored]
        rows, base, steps, first_pick, slots, claimed = self._columns(
            scored,
            self._first_pick[owners],
            self._batch.idx_mapping_np[owners],
            self._claimed(scored),
        )
        seeds = chain.step_seeds(base, self._batch.input_ids[rows], steps, Salt.PICK)
        seeds = torch.where(steps > 0, seeds, first_pick)
        size = ROWS_SCORED_AT_ONCE
        scores = torch.cat(
            [
                chain.scores(hidden[some_rows], some_seeds, codebook)
                for some_rows, some_seeds in zip(
                    rows.split(size), seeds.split(size), strict=True
                )
            ]
        )
        best = scores.amax(-1)
        own = torch.where(best.isfinite(), scores.argmax(-1), NOT_FINITE)
        tokens = torch.where(claimed < 0, own, claimed)
        theirs = scores.gather(-1, claimed.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        margins[slots, steps] = best - theirs
        tokens = tokens[self._upload(np.searchsorted(scored, self._last_rows))]
        if not self._ending.any():
            return tokens, None
        width = int(self._max_tokens.max()) + 1
        return tokens, margins[:, :width][self._batch.idx_mapping]
