"""Watch a model load, and note where each checkpoint tensor's elements go.

Models fuse, shard and transpose their weights in code of their own. All of it ends in
`copy_` from a view of a checkpoint tensor, whose strides say which elements it holds.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm.model_executor.model_loader.reload.geometry import Fallback, box_and_region
from vllm.perturb.fingerprint import sample_digest
from vllm.perturb.weights.pieces import Dim, Piece
from vllm.perturb.weights.selection import is_scale

aten = torch.ops.aten

_COPIES = (aten.clone, aten._to_copy)
# Loaders use these for padding, and for defaults that the checkpoint then replaces.
_FILLS = (aten.fill_, aten.zero_)


class _Origin(NamedTuple):
    """A dense run of a storage that holds checkpoint elements."""

    piece: Piece
    itemsize: int
    is_whole: bool


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset())


def _strided(tensor: torch.Tensor, index_strides: Iterable[int]) -> tuple[Dim, ...]:
    return tuple(map(Dim, tensor.shape, index_strides, tensor.stride()))


def _through(copy: Piece, start: int, dims: tuple[Dim, ...]) -> tuple[int, list[Dim]]:
    """Turn a view of a dense copy of checkpoint elements into a view of those."""
    axes = sorted((d for d in copy.dims if d.size > 1), key=lambda d: -d.stride)
    box, sizes, strides = box_and_region(tuple(d.size for d in axes), start, list(dims))
    parts = zip(sizes, strides, strict=True)
    index, found = copy.index, []
    for axis, (begin, end) in zip(axes, box, strict=True):
        index += begin * axis.index_stride
        left = end - begin
        for size, stride in parts:
            left //= size
            found.append(Dim(size, left * axis.index_stride, stride))
            if left == 1:
                break
    return index, found


class Recorder(TorchDispatchMode):
    def __init__(self, tied_rows: int | None = None) -> None:
        """`tied_rows` is the vocabulary's size, if the model ties its embeddings."""
        super().__init__()
        self.names: list[str] = []
        self.samples: dict[str, str] = {}
        self.scales: dict[str, torch.Tensor] = {}
        self.same_as: dict[str, str] = {}
        """A head that the checkpoint stores again, to the embedding that it equals."""
        self._tied_rows = tied_rows
        self._embeddings: dict[bytes, str] = {}
        self._origins: WeakKeyDictionary[Any, list[_Origin]] = WeakKeyDictionary()
        self._written: WeakKeyDictionary[Any, dict[Any, Piece]] = WeakKeyDictionary()

    def watch(
        self, weights: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            tensor = tensor.contiguous()
            self.names.append(name)
            self.samples[name] = sample_digest(tensor)
            if is_scale(name):
                self.scales[name] = tensor.to("cpu", copy=True)
            if tensor.dim() == 2 and len(tensor) == self._tied_rows:
                self._note_embedding(name, tensor)
            dims = _strided(tensor, tensor.stride())
            whole = Piece(name, tuple(tensor.shape), 0, _offset(tensor), dims)
            origins = self._origins.setdefault(tensor.untyped_storage(), [])
            origins.append(_Origin(whole, tensor.itemsize, True))
            yield name, tensor

    def _note_embedding(self, name: str, tensor: torch.Tensor) -> None:
        # By content, since a pipeline's last stage holds the head and no embedding.
        digest = hashlib.sha256(tensor.cpu().view(torch.uint8).numpy().data).digest()
        first = self._embeddings.setdefault(digest, name)
        if first != name:
            embedding, head = sorted((first, name), key=lambda n: "lm_head" in n)
            self.same_as[head] = embedding

    def pieces_of(self, weight: torch.Tensor) -> list[Piece]:
        """What a loaded parameter holds, with offsets from its first element."""
        if weight.is_meta or not weight.numel() or not weight.is_contiguous():
            return []
        pieces = list(self._written.get(weight.untyped_storage(), {}).values())
        if not pieces and (adopted := self._trace(weight, weight)):
            pieces = [adopted]
        start = _offset(weight)
        return [
            replace(p, name=self.same_as.get(p.name, p.name), offset=p.offset - start)
            for p in pieces
            if start <= p.offset and p.end <= start + weight.numel()
        ]

    def _trace(self, source: torch.Tensor, target: torch.Tensor) -> Piece | None:
        """The checkpoint elements that `target.copy_(source)` moves, if it does."""
        start = _offset(source)
        # The newest first, as some loaders read every tensor into one buffer.
        for held in reversed(self._origins.get(source.untyped_storage(), ())):
            origin = held.piece
            if held.itemsize == source.itemsize and origin.offset <= start < origin.end:
                break
        else:
            return None
        dims = _strided(target, source.expand(target.shape).stride())
        if any(d.size > 1 and not d.index_stride for d in dims):
            return None
        index = start - origin.offset
        if not held.is_whole:
            try:
                index, found = _through(origin, index, dims)
            except Fallback:
                return None
            dims = tuple(found)
        return replace(origin, index=index, offset=_offset(target), dims=dims)

    def _forget(self, target: torch.Tensor) -> None:
        """`target` now holds something computed, to which noise cannot be added."""
        storage = target.untyped_storage()
        span = Piece("", (), 0, _offset(target), _strided(target, target.stride()))

        def is_apart(piece: Piece) -> bool:
            return piece.end <= span.offset or span.end <= piece.offset

        if origins := self._origins.get(storage):
            self._origins[storage] = [o for o in origins if is_apart(o.piece)]
        if written := self._written.get(storage):
            self._written[storage] = {k: p for k, p in written.items() if is_apart(p)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or not result.numel():
            return result
        op = func.overloadpacket
        if op is aten.copy_ and (piece := self._trace(args[1], result)):
            written = self._written.setdefault(result.untyped_storage(), {})
            written[piece.offset] = piece
        elif op in _COPIES and (piece := self._trace(args[0], result)):
            origin = _Origin(piece, result.itemsize, False)
            self._origins[result.untyped_storage()] = [origin]
        elif (
            func._schema.is_mutable
            and op not in _FILLS
            and torch.Tag.inplace_view not in func.tags
        ):
            self._forget(result)
        return result
