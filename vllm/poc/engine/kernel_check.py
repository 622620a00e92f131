"""Hold each of PoC's kernels against its twin, on this device and at the model's sizes.

A kernel is launched once, on as many rows as the largest step gives it. Its twin takes
a few rows at a time, since it needs many times the memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from vllm.config.poc import MAX_K_DIM
from vllm.poc import chain
from vllm.poc.engine.slots import Slots
from vllm.poc.gpu_random import direction
from vllm.poc.kernels import TWINS, Kernels
from vllm.poc.spans import Span
from vllm.poc.tables import KEEP_LOGITS

# What two float32 results may differ by, if they take a logarithm or sum in any order.
_ROUNDING = 1e-5
_TWIN_ROWS = 1024
_EPS = 1e-6
_K_DIMS = (12, MAX_K_DIM)


@dataclass(frozen=True)
class Sizes:
    num_tokens: int
    hidden_size: int
    dtype: torch.dtype
    num_streams: int
    """Some models keep several residual states for a token."""
    vocab_size: int
    experts: list[tuple[int, int]]
    """For each seeded gate, its number of experts and how many of them it picks."""
    fused: str | None
    """The fused kernel that the model uses."""


def _differ(ours: torch.Tensor, twins: torch.Tensor) -> torch.Tensor:
    return (ours != twins).any()


def _stray(ours: torch.Tensor, twins: torch.Tensor) -> torch.Tensor:
    """A value on the edge between two 16-bit numbers may be rounded to either."""
    allowed = _ROUNDING + torch.finfo(twins.dtype).eps * twins.float().abs()
    error = (ours.float() - twins.float()).abs().nan_to_num(torch.inf)
    return (error > allowed).any()


class KernelCheck:
    """Each check yields flags, which are true where the kernel is wrong."""

    def __init__(self, kernels: Kernels, sizes: Sizes, slots: Slots) -> None:
        self._kernels, self._sizes, self._upload = kernels, sizes, slots.upload
        self._rng = np.random.default_rng(0)
        # Triton compiles for the widths of these tables, so they are the real ones'.
        self._seeds = self._words(*slots.seeds.shape)
        self._margins = torch.zeros_like(slots.margins)
        self._states = self._empty(sizes.num_tokens * sizes.num_streams)

    def wrong_kernels(self) -> list[str]:
        checks = {
            "fill_normal": self._fill_normal(),  # First, as it fills `_states`.
            "reflect": self._reflect(),
            "feed": self._feed(),
            "route": self._route(),
            "project": self._project(),
            "score": self._score(),
        }
        fused = {"reflect_add": self._reflect_add, "reflect_mix": self._reflect_mix}
        if name := self._sizes.fused:
            checks[name] = fused[name]()
        return [name for name, flags in checks.items() if any(map(bool, list(flags)))]

    def _words(self, *shape: int) -> torch.Tensor:
        return self._upload(self._rng.integers(2**32, size=shape))

    def _table(self, *columns: np.ndarray) -> torch.Tensor:
        return self._upload(np.stack(columns, 1, dtype=np.int32))

    def _empty(self, num_rows: int) -> torch.Tensor:
        shape = num_rows, self._sizes.hidden_size
        return self._seeds.new_empty(shape, dtype=self._sizes.dtype)

    @staticmethod
    def _parts(num_rows: int) -> Iterable[slice]:
        return (slice(i, i + _TWIN_ROWS) for i in range(0, num_rows, _TWIN_ROWS))

    def _fill_normal(self) -> Iterator[torch.Tensor]:
        prompts = self._states[: self._sizes.num_tokens].split(_TWIN_ROWS)
        stride = prompts[0].numel()
        # Each is a chunk from the middle of a prompt.
        spans = [
            Span(2**32 - 1 - i, 2 * stride, 7, 7 + prompt.numel(), i * stride)
            for i, prompt in enumerate(prompts)
        ]
        self._kernels.fill_normal(self._states, spans)
        for prompt, span in zip(prompts, spans, strict=True):
            expected = torch.empty_like(prompt)
            TWINS.fill_normal(expected, [span._replace(offset=0)])
            yield _stray(prompt, expected)
            prompt.copy_(expected)
        first, *others = self._states.split(self._sizes.num_tokens)
        for stream in others:
            stream.copy_(first)

    def _reflect(self) -> Iterator[torch.Tensor]:
        v = direction(self._words(1)[0], self._sizes.hidden_size)
        ours = self._kernels.reflect(self._states, v)
        for part in self._parts(len(ours)):
            yield _differ(ours[part], TWINS.reflect(self._states[part], v))

    def _reflect_add(self) -> Iterator[torch.Tensor]:
        x, v = self._states, direction(self._words(1)[0], self._sizes.hidden_size)
        for weight in (None, x[0]):
            ours = self._kernels.reflect_add(x, x.flip(1), v, weight, _EPS)
            for part in self._parts(len(x)):
                expected = TWINS.reflect_add(x[part], x[part].flip(1), v, weight, _EPS)
                yield _differ(ours[0][part], expected[0])
                if weight is not None:
                    yield _stray(ours[1][part], expected[1])

    def _reflect_mix(self) -> Iterator[torch.Tensor]:
        count, num_streams = self._sizes.num_tokens, self._sizes.num_streams
        v = direction(self._words(1)[0], self._sizes.hidden_size)
        x, streams = self._states[:count], self._states.view(count, num_streams, -1)
        post, comb = (
            self._upload(self._rng.random((count, num_streams, width), np.float32))
            for width in (1, num_streams)
        )
        ours = streams.clone()
        self._kernels.reflect_mix(x, ours, v, post, comb)
        for part in self._parts(count):
            expected = streams[part].clone()
            TWINS.reflect_mix(x[part], expected, v, post[part], comb[part])
            yield _differ(ours[part], expected)

    def _feed(self) -> Iterator[torch.Tensor]:
        sizes, rng = self._sizes, self._rng
        count = sizes.num_tokens
        # A slot of -1 is padding, and a step of -1 the prefill scheme.
        slots = rng.integers(-1, len(self._seeds), count)
        steps = np.where(slots < 0, -1, rng.integers(-1, 4, count))
        rows = self._table(slots, steps, np.arange(count))
        points = self._upload(
            rng.integers(chain.NUM_POINTS, size=count, dtype=np.int32)
        )

        def fed(kernels: Kernels, part: slice) -> list[torch.Tensor]:
            embeddings = self._states[:count][part].clone()
            token_ids = torch.zeros_like(points[part])
            routes = self._seeds.new_zeros(len(token_ids), len(sizes.experts))
            outputs = embeddings, token_ids, routes if sizes.experts else None
            given = rows[part], points[part], self._seeds
            kernels.feed(*outputs, *given, sizes.vocab_size)
            return [embeddings, token_ids, routes]

        ours = fed(self._kernels, slice(None))
        for part in self._parts(count):
            expected = fed(TWINS, part)
            yield _stray(ours[0][part], expected[0])
            yield _differ(ours[1][part], expected[1])
            yield _differ(ours[2][part], expected[2])

    def _route(self) -> Iterator[torch.Tensor]:
        count = self._sizes.num_tokens
        for width, top_k in set(self._sizes.experts):
            logits = self._upload(self._rng.random((count, width), np.float32))
            hashes = self._words(count, len(self._sizes.experts))[:, -1]
            hashes[::3] = KEEP_LOGITS
            given = logits, hashes, width, top_k
            yield _differ(self._kernels.route(*given), TWINS.route(*given))

    def _project(self) -> Iterator[torch.Tensor]:
        states = self._states[: len(self._seeds)]
        for k_dim in {min(k, self._sizes.hidden_size) for k in _K_DIMS}:
            given = states, self._words(len(states), k_dim)
            yield _stray(self._kernels.project(*given), TWINS.project(*given))

    def _score(self) -> Iterator[torch.Tensor]:
        if self._sizes.hidden_size < chain.SPHERE_DIM:
            return
        rows = np.arange(min(self._sizes.num_tokens, self._margins.numel()))
        steps, slots = np.divmod(rows, len(self._margins))
        draw = self._rng.integers(chain.NUM_POINTS, size=(2, len(rows)), dtype=np.int32)
        points, claimed = self._upload(draw[0]), np.where(rows % 2, draw[1], -1)
        scored = self._table(rows, slots, steps, claimed)
        codebook = chain.load_codebook().to(points.device)

        def score(kernels: Kernels) -> tuple[torch.Tensor, torch.Tensor]:
            margins = torch.zeros_like(self._margins)
            given = self._states, scored, points, self._seeds, codebook
            return kernels.score(margins, *given), margins

        tokens, margins = score(self._kernels)
        expected_tokens, expected_margins = score(TWINS)
        yield _stray(margins, expected_margins)
        yield _differ(tokens[1::2], expected_tokens[1::2])
        # Either of two points that nearly tie is right, so the twin scores our choice.
        scored = scored[::2].clone()
        scored[:, -1] = tokens[::2].clamp(0, chain.NUM_POINTS - 1)
        yield (score(TWINS)[1] > _ROUNDING).any()
