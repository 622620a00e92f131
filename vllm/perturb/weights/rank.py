"""One rank's weights, and what the API server and the exporter may ask of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch

from vllm.perturb.errors import Refusal
from vllm.perturb.fingerprint import sample_digest
from vllm.perturb.history import digest_of
from vllm.perturb.kernels import Kernel
from vllm.perturb.state import Step
from vllm.perturb.weights import snapshots, wire
from vllm.perturb.weights.layers import PackedLayer, PlainLayer
from vllm.perturb.weights.pieces import Piece
from vllm.perturb.weights.placement import Placement
from vllm.perturb.weights.update import Update
from vllm.perturb.weights.weight import Weight, checksums


@dataclass
class RankWeights:
    layers: list[PlainLayer | PackedLayer]
    kernel: Kernel
    device: torch.device
    names: list[str]
    """Of every tensor that the checkpoint offered."""
    same_as: dict[str, str]
    computed: list[str]
    samples: dict[str, str] = field(default_factory=dict)
    """The `sample_digest` of each of those tensors."""
    read_checkpoint: Callable[[], Iterable[tuple[str, torch.Tensor]]] = tuple
    place_exact: Callable[[int], Placement] | None = None
    """Finds room for that many bytes of float32 base, if commits are to keep one."""
    num_local_ranks: int = 1
    check_members: Callable[[], None] = lambda: None
    """Members put their check here, to be asked for once the model has warmed up."""
    rehook_members: Callable[[], None] = lambda: None
    """And this, since a weight update by other means makes experts' kernels anew."""
    _served_checksums: list[int] | None = None
    """As the last switch left them. None if it did not end."""
    _was_updated_by_others: bool = False
    _checkpoint_checksums: list[int] | None = None

    @property
    def weights(self) -> list[Weight]:
        return [w for layer in self.layers for w in layer.weights if w.layout]

    def describe(self) -> dict[str, Any]:
        weights = self.weights
        return {
            "names": self.names,
            "touched": sorted({p.name for weight in weights for p in weight.pieces}),
            "low_rank": sorted({name for w in weights for name in w.low_rank}),
            "same_as": self.same_as,
            "computed": self.computed,
            "samples": self.samples,
            "is_narrow": any(weight.base.itemsize < 4 for weight in weights),
            "num_elements": sum(w.layout.num_elements for w in weights if w.layout),
        }

    def write(self, steps: Sequence[Step]) -> int:
        """Make the weights the base plus `steps`. Returns how many elements differ."""
        self._served_checksums = None
        noise = Update(steps, self.device)
        for layer in self.layers:
            layer.write(self.kernel, noise)
        return int(noise.num_changed)

    def stale_layer(self) -> str | None:
        """A packed layer whose live weights do not follow from its base, if any."""
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                try:
                    if not layer.is_reproduced(self.kernel):
                        return layer.name
                except Exception as error:
                    error.add_note(f"Perturbation was packing {layer.name} again.")
                    raise
        return None

    def _served(self) -> list[int]:
        tensors = (tensor for layer in self.layers for tensor in layer.served())
        return checksums(tensors, self.device)

    def note_served(self) -> None:
        self._served_checksums = self._served()

    def is_updated(self) -> bool:
        """Whether the served weights have been changed by other means."""
        return self._served_checksums not in (None, self._served())

    def check_adopt(self) -> None:
        if name := self.stale_layer():
            raise Refusal(
                f"{name} was updated by other means and then packed, so it cannot "
                "become the base; restart the server on the new checkpoint"
            )

    def adopt(self) -> list[int]:
        """Make such an update the base. Returns its checksums, if it is a new one."""
        self.store()
        self._forget_exact()
        found = self._checksums()
        self._was_updated_by_others = found != self._checkpoint_checksums
        return found if self._was_updated_by_others else []

    def store(self) -> None:
        """Make the served weights the base, as they were rounded."""
        self._remember_checkpoint()
        for layer in self.layers:
            layer.store(self.kernel)

    def check_commit(self) -> None:
        """Make the float32 base, if it is wanted and this is the first commit."""
        narrow = [w for w in self.weights if w.base.itemsize < 4 and w.exact is None]
        if narrow and self.place_exact is not None:
            placement = self.place_exact(sum(4 * w.base.numel() for w in narrow))
            for weight in narrow:
                weight.exact = placement.keep(weight.base, torch.float32)

    def commit(self, commits: Sequence[Sequence[Step]], first_draw: int) -> int:
        """Add each list to the base, in one pass. Follow it with a `write`."""
        self.check_commit()
        self._remember_checkpoint()
        updates = [Update(steps, self.device) for steps in commits]
        size = 1 if self.kernel.draws_parameters else len(updates)
        for start in range(0, len(updates), size):
            some, draw = updates[start : start + size], first_draw + start
            num_changed = sum(w.commit(some, self.kernel, draw) for w in self.weights)
        return int(num_changed)

    def check_reload(self) -> None:
        if self._was_updated_by_others:
            raise Refusal(
                "the base holds a weight update by other means, which no recipe can "
                "make again; restart the server"
            )
        touched = {piece.name for weight in self.weights for piece in weight.pieces}
        if computed := touched.intersection(self.computed):
            raise Refusal(
                f"{min(computed)} cannot be read again from the checkpoint, as the "
                "loader computed it; restart the server"
            )
        try:
            found = {name: sample_digest(t) for name, t in self.read_checkpoint()}
        except Exception as error:
            raise Refusal(f"the checkpoint cannot be read again: {error}") from None
        if found != self.samples:
            raise Refusal("the checkpoint's files have changed since start-up")

    def reload(self) -> None:
        """Make the checkpoint the base again. Follow it with a `write`."""
        self.check_reload()
        self._remember_checkpoint()
        places = defaultdict(list)
        for weight in self.weights:
            for piece in weight.pieces:
                places[piece.name].append((piece, weight.base))
        for name, tensor in self.read_checkpoint():
            for piece, base in places.get(name, ()):
                piece.in_weight(base).copy_(piece.in_checkpoint(tensor.contiguous()))
        self._forget_exact()
        # Proof of Compute runs again on these weights, so every bit must be back.
        if self._checksums() != self._checkpoint_checksums:
            raise RuntimeError("the checkpoint did not give its first weights again")

    def _forget_exact(self) -> None:
        for weight in self.weights:
            if weight.exact is not None:
                weight.exact.copy_(weight.base)

    def _checksums(self) -> list[int]:
        return checksums((weight.base for weight in self.weights), self.device)

    def _remember_checkpoint(self) -> None:
        """Call this before the base moves. Most servers never need to pay for it."""
        if self._checkpoint_checksums is None:
            self._checkpoint_checksums = self._checksums()

    def _snapshot(self, folder: str) -> tuple[Path, list[torch.Tensor]]:
        """Its file is named by what this rank holds, so no other share can be taken."""
        self._remember_checkpoint()
        tensors = [t for w in self.weights for t in (w.base, w.exact) if t is not None]
        name = digest_of(
            [(str(tensor.dtype), tensor.numel()) for tensor in tensors],
            repr([weight.pieces for weight in self.weights]),
            self._checkpoint_checksums,
        )
        return Path(folder, f"{name}.weights"), tensors

    def save_snapshot(self, folder: str) -> None:
        snapshots.save(*self._snapshot(folder), self.num_local_ranks)

    def has_snapshot(self, folder: str) -> bool:
        return snapshots.is_whole(*self._snapshot(folder))

    def load_snapshot(self, folder: str) -> None:
        """Follow it with a `write`."""
        snapshots.load(*self._snapshot(folder))

    def drop_snapshots(self, folders: Sequence[str]) -> None:
        for folder in folders:
            snapshots.drop(self._snapshot(folder)[0])

    def read(self, names: Sequence[str]) -> list[tuple[Piece, torch.Tensor]]:
        """This rank's share of these checkpoint tensors, as they now are."""
        wanted, found = set(names), []
        for layer in self.layers:
            if any(p.name in wanted for w in layer.weights for p in w.pieces):
                found += [
                    (piece, piece.in_weight(tensor).to("cpu", copy=True))
                    for weight, tensor in layer.current(self.kernel)
                    for piece in weight.pieces
                    if piece.name in wanted
                ]
        return found

    def send(self, names: Sequence[str]) -> bytes:
        """What `read` gives, in a form that can pass through the API server."""
        wanted = set(names)
        sizes = {
            piece.name: prod(piece.shape)
            for weight in self.weights
            for piece in weight.pieces
            if piece.name in wanted
        }
        if len(sizes) > 1 and sum(sizes.values()) > wire.MAX_ELEMENTS:
            raise Refusal(f"ask for one tensor, or {wire.MAX_ELEMENTS} elements")
        return wire.encode(self.read(names))
