"""PoC's fused kernels: Triton on GPUs, C++ on CPUs.

`Kernels`, below, checks the arguments and calls the device's back end. To learn what a
kernel computes, read `twins`, where plain torch defines each one's result.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from vllm.fork.kernels import choose
from vllm.poc.chain import SPHERE_DIM
from vllm.poc.kernels import twins
from vllm.poc.spans import Span
from vllm.poc.tables import Fed, Scored, Seed


class Backend(Protocol):
    """Unchecked kernels over contiguous tensors."""

    def fill_normal(self, out: torch.Tensor, spans: Sequence[Span]) -> None: ...

    def fill_rows(
        self, out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor
    ) -> None: ...

    def reflect(self, out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None: ...

    def reflect_add(
        self,
        total: torch.Tensor,
        normed: torch.Tensor | None,
        x: torch.Tensor,
        residual: torch.Tensor,
        v: torch.Tensor,
        weight: torch.Tensor | None,
        eps: float,
    ) -> None: ...

    def reflect_mix(
        self,
        x: torch.Tensor,
        streams: torch.Tensor,
        v: torch.Tensor,
        post: torch.Tensor,
        comb: torch.Tensor,
    ) -> None: ...

    def feed(
        self,
        embeddings: torch.Tensor | None,
        token_ids: torch.Tensor | None,
        routes: torch.Tensor | None,
        rows: torch.Tensor,
        points: torch.Tensor,
        seeds: torch.Tensor,
        vocab_size: int,
    ) -> None: ...

    def route(
        self,
        out: torch.Tensor,
        logits: torch.Tensor,
        hashes: torch.Tensor,
        width: int,
        top_k: int,
    ) -> None: ...

    def project(
        self, out: torch.Tensor, states: torch.Tensor, seeds: torch.Tensor
    ) -> None: ...

    def score(
        self,
        tokens: torch.Tensor,
        margins: torch.Tensor,
        hidden: torch.Tensor,
        scored: torch.Tensor,
        points: torch.Tensor,
        seeds: torch.Tensor,
        codebook: torch.Tensor,
    ) -> None: ...


def _expect(
    x: torch.Tensor,
    like: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype | None = None,
) -> None:
    wanted = shape, dtype or like.dtype, like.device
    if (x.shape, x.dtype, x.device) != wanted or not x.is_contiguous():
        found = tuple(x.shape), x.dtype, x.device
        raise ValueError(f"a kernel needs a contiguous tensor of {wanted}, not {found}")


class Kernels:
    """A back end's kernels, behind checks that prevent out-of-bounds access."""

    def __init__(self, backend: Backend, name: str, fuses: bool = False) -> None:
        self._backend = backend
        self.name = name
        self.fuses = fuses
        """Whether `reflect_add` and `reflect_mix` are quicker than their parts."""

    @classmethod
    def for_device(cls, device: torch.device) -> "Kernels":
        backend, name = choose(device, __name__)
        return cls(backend, name, fuses=name == "Triton")

    def fill_normal(self, out: torch.Tensor, spans: Sequence[Span]) -> None:
        """Write each span into the flattened `out`, cast to its dtype."""
        if not out.is_contiguous():
            raise ValueError("fill_normal needs a contiguous tensor")
        size = out.numel()
        for span in spans:
            if not 0 <= span.begin <= span.end <= span.length < 2**32:
                raise ValueError(f"{span} is outside its generator")
            if not 0 <= span.offset <= size - (span.end - span.begin):
                raise ValueError(f"{span} does not fit {size} elements")
        if spans:
            self._backend.fill_normal(out, spans)

    def fill_rows(
        self, out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor
    ) -> None:
        """Write `normal(seed)` into each of `rows`, which must be rows of `out`.

        Rows and seeds are on the device and are never read back, even to check them.
        """
        if out.ndim != 2 or not out.is_contiguous():
            raise ValueError("fill_rows needs a contiguous matrix")
        for given in (rows, seeds):
            if (given.shape, given.dtype, given.device) != (
                (rows.numel(),),
                torch.int64,
                out.device,
            ):
                raise ValueError("fill_rows needs an int64 seed per row, beside out")
        if rows.numel():
            self._backend.fill_rows(out, rows, seeds)

    def reflect(
        self, x: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`x - 2(x·v)v` along the last axis, with `v` rounded to the dtype of `x`.

        It makes a new tensor by default: a model may hold on to a layer's output.
        """
        if x.shape[-1:] != v.shape or x.device != v.device:
            raise ValueError(
                f"cannot reflect {tuple(x.shape)} on {x.device} "
                f"along {tuple(v.shape)} on {v.device}"
            )
        x = x.contiguous()
        if out is None:
            out = torch.empty_like(x)
        elif (out.shape, out.dtype, out.device) != (
            x.shape,
            x.dtype,
            x.device,
        ) or not out.is_contiguous():
            raise ValueError("out must be contiguous, and like x")
        if x.numel():
            self._backend.reflect(out, x, v.to(x.dtype).contiguous())
        return out

    def reflect_add(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        v: torch.Tensor,
        weight: torch.Tensor | None = None,
        eps: float = 0.0,
        in_place: bool = False,
    ) -> list[torch.Tensor]:
        """The sum of the two reflections and, given a weight, the sum's RMS norm.

        With `in_place` they may overwrite `residual` and `x`.
        """
        v = v.to(x.dtype).contiguous()
        x, residual = x.contiguous(), residual.contiguous()
        _expect(residual, x, (len(x), *v.shape))
        _expect(x, v, (len(x), len(v)))
        total, normed = residual if in_place else torch.empty_like(x), None
        if weight is not None:
            _expect(weight, x, v.shape, weight.dtype)
            normed = x if in_place else torch.empty_like(x)
        if x.numel():
            self._backend.reflect_add(total, normed, x, residual, v, weight, eps)
        return [total] if normed is None else [total, normed]

    def reflect_mix(
        self,
        x: torch.Tensor,
        streams: torch.Tensor,
        v: torch.Tensor,
        post: torch.Tensor,
        comb: torch.Tensor,
    ) -> None:
        """Reflect `x` and a token's residual streams, and mix them into the streams.

        Stream `j` becomes `post[j]·x` plus the sum of `comb[i, j]·streams[i]`.
        """
        x, v = x.contiguous(), v.to(x.dtype).contiguous()
        num_tokens, count = streams.shape[:2]
        _expect(x, v, (num_tokens, len(v)))
        _expect(streams, x, (num_tokens, count, *v.shape))
        _expect(post, x, (num_tokens, count, 1), torch.float32)
        _expect(comb, x, (num_tokens, count, count), torch.float32)
        if x.numel():
            self._backend.reflect_mix(x, streams, v, post, comb)

    def feed(
        self,
        embeddings: torch.Tensor | None,
        token_ids: torch.Tensor | None,
        routes: torch.Tensor | None,
        rows: torch.Tensor,
        points: torch.Tensor,
        seeds: torch.Tensor,
        vocab_size: int,
    ) -> None:
        """Write a step's token ids, routing hashes and decode-step embeddings.

        `fill_normal` writes the prompts' embeddings. `rows` is a table with the columns
        of `Fed`, and `points` holds each row's previous point.
        """
        given = (embeddings, token_ids, routes, rows, points, seeds)
        if not all(each is None or each.is_contiguous() for each in given):
            raise ValueError("feed needs contiguous tensors")
        if rows.shape[1] != len(Fed) or any(
            each is not None and each.shape[0] != rows.shape[0] for each in given[:-1]
        ):
            raise ValueError(
                "feed needs a row of each tensor for each row of its table"
            )
        if routes is not None and Seed.REST + routes.shape[1] > seeds.shape[1]:
            raise ValueError("feed needs a seed for each gate")
        self._backend.feed(*given, vocab_size)

    def route(
        self, logits: torch.Tensor, hashes: torch.Tensor, width: int, top_k: int
    ) -> torch.Tensor:
        """An MoE gate's logits, the first `width` of each row made from its hash."""
        if hashes.shape != logits.shape[:1] or width > logits.shape[1]:
            raise ValueError(f"cannot route {tuple(logits.shape)} by {len(hashes)}")
        logits = logits.contiguous()
        out = torch.empty_like(logits)
        if logits.numel():
            self._backend.route(out, logits, hashes, width, top_k)
        return out

    def project(self, states: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
        """Turn last hidden states into the prefill scheme's vectors.

        A row of `seeds` holds the seed that picks dimensions, then the rotation's
        seeds.
        """
        if states.shape[0] != seeds.shape[0] or seeds.shape[1] > states.shape[1]:
            raise ValueError(f"cannot project {states.shape} by {seeds.shape} seeds")
        out = torch.empty(seeds.shape, dtype=torch.float32, device=states.device)
        self._backend.project(out, states.contiguous(), seeds.contiguous())
        return out

    def score(
        self,
        margins: torch.Tensor,
        hidden: torch.Tensor,
        scored: torch.Tensor,
        points: torch.Tensor,
        seeds: torch.Tensor,
        codebook: torch.Tensor,
    ) -> torch.Tensor:
        """Return the decode scheme's point to feed after each row of `scored`.

        `scored` is a table with the columns of `Scored`. Each row's margin is written
        to `margins`, by slot and step.
        """
        if hidden.shape[1] < SPHERE_DIM or scored.shape[1] != len(Scored):
            raise ValueError(f"cannot score {hidden.shape} by a table {scored.shape}")
        tokens = torch.empty(scored.shape[0], dtype=torch.int64, device=hidden.device)
        self._backend.score(
            tokens, margins, hidden.contiguous(), scored, points, seeds, codebook
        )
        return tokens


TWINS = Kernels(twins, "plain torch")
