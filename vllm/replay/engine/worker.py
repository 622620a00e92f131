"""On the last stage's workers: score the rows of the one-pass replays in a step.

Logits exist for one tile of rows at a time, so memory does not grow with an answer's
length. Nothing here waits for the device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vllm.replay.engine.gaps import gaps
from vllm.replay.engine.rows import Masks, TokenRun
from vllm.replay.engine.sampling import RowSampler
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.results import ReplayScores, StepResults

# 128 MiB in float32.
_LOGITS_PER_TILE = 1 << 25
# Each row's penalties and thinking budget look through the tile's earlier rows.
_MAX_TILE_ROWS = 256
# The most that scoring holds at once, counted in tiles of float32.
_TILES_HELD = 6


@dataclass(frozen=True)
class _Piece:
    """One request's share of a tile: from `start` to `stop` among its `rows`."""

    name: str
    rows: TokenRun
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def _tile_rows(runner: Any) -> int:
    return max(1, min(_MAX_TILE_ROWS, _LOGITS_PER_TILE // runner.vocab_size))


def profile(runner: Any) -> torch.Tensor:
    """Take the memory of `score` while vLLM measures what the KV cache may have."""
    shape = _TILES_HELD, _tile_rows(runner), runner.vocab_size
    return torch.empty(shape, dtype=torch.float32, device=runner.device)


def _tiles(replays: dict[str, TokenRun], size: int) -> Iterator[list[_Piece]]:
    """Short answers share a tile, so that the head's weights are read once for them."""
    tile: list[_Piece] = []
    room = size
    for name, rows in replays.items():
        start = 0
        while start < len(rows.token_ids):
            tile.append(
                _Piece(name, rows, start, min(start + room, len(rows.token_ids)))
            )
            start, room = tile[-1].stop, room - len(tile[-1])
            if not room:
                yield tile
                tile, room = [], size
    if tile:
        yield tile


def _apply(masks: Masks, piece: _Piece, logits: torch.Tensor) -> None:
    of_rows = masks.distinct[masks.index_of_row[piece.start : piece.stop]]
    packed = async_tensor_h2d(of_rows, logits.device)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    is_masked = (~packed[..., None] & bits).bool().flatten(1)
    logits.masked_fill_(is_masked[:, : logits.shape[1]], -torch.inf)


def _score(
    runner: Any, piece: _Piece, logits: torch.Tensor
) -> tuple[LogprobsTensors, torch.Tensor | None]:
    rows, found = piece.rows, None
    if rows.masks is not None:
        _apply(rows.masks, piece, logits)
    token_ids = rows.token_ids[piece.start : piece.stop]
    claimed = async_tensor_h2d(token_ids, logits.device, torch.int64)
    slot = runner.req_states.req_id_to_index[piece.name]
    index, position = rows.first_index + piece.start, rows.first_position + piece.start
    sampler = RowSampler(runner.sampler, slot, claimed, index, position)
    if rows.is_processed or rows.audit_seed is not None:
        weighed = sampler.weigh(logits)
        claimed_logits = weighed.gather(1, claimed[:, None]).view(-1).float()
        processed = sampler.truncate(weighed)
        if rows.audit_seed is not None:
            tile = runner.sampler.noise.kernels, processed, claimed, claimed_logits
            found = gaps(*tile, rows.audit_seed, sampler.temperature, index)
        if rows.is_processed:
            logits = processed
    return sampler.logprobs(logits, rows.num_logprobs), found


def score(
    runner: Any, hidden_states: torch.Tensor, batch: Any, replays: dict[str, TokenRun]
) -> StepResults[torch.Tensor]:
    numbers = {name: number for number, name in enumerate(batch.req_ids)}

    def inputs_of(piece: _Piece) -> torch.Tensor:
        # With drafts in the batch, only the device knows where a request begins.
        first = batch.query_start_loc[numbers[piece.name]] + piece.rows.offset
        return torch.arange(piece.start, piece.stop, device=first.device) + first

    parts: dict[str, list[tuple[LogprobsTensors, Any]]] = {name: [] for name in replays}
    for tile in _tiles(replays, _tile_rows(runner)):
        states = hidden_states[torch.cat([inputs_of(piece) for piece in tile])]
        logits = runner.model.compute_logits(states)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
        for piece, own in zip(tile, logits.split([*map(len, tile)]), strict=True):
            parts[piece.name].append(_score(runner, piece, own))
        del logits, own

    scored = {}
    for name, scores in parts.items():
        logprobs, found = zip(*scores, strict=True)
        token_ids, values, ranks = LogprobsTensors.cat(logprobs)[:3]
        is_audited = replays[name].audit_seed is not None
        all_gaps = torch.cat(found) if is_audited else None
        scored[name] = ReplayScores(token_ids, values, ranks, all_gaps)
    return StepResults(replays=scored)
