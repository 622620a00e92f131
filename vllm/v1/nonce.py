"""What makes an engine request a nonce of Proof of Compute.

This module is outside `vllm.poc` because upstream's request types refer to it, and that
package loads only with `--enable-poc`. `NonceParams` is a field of the engine request
and not of the sampling parameters, so no inference route can set it.
"""

from enum import StrEnum

import msgspec


class Path(StrEnum):
    """The ways to run a PoC step, fastest first. Each trusts less than the last."""

    FAST = "fast"
    """Our kernels, with compiled code and CUDA graphs wherever chat has them."""
    EAGER = "eager"
    """Our kernels, with neither."""
    PLAIN = "plain"
    """The kernels' twins in plain torch, with neither."""


class Way(msgspec.Struct, array_like=True, frozen=True):
    """How a nonce is run. The fields after `path` are for the self-check."""

    path: Path = Path.FAST
    is_probe: bool = False
    """It yields to chat, and stays out of the metrics."""
    skips_graphs: bool = False
    """Run what a CUDA graph holds, at the graph's padded shape, but not the graph.

    A step that is padded for a full graph still replays it.
    """
    is_blank: bool = False
    """Reflect and route by zeros, as a CUDA graph does while it is captured."""
    is_nudged: bool = False
    """Move some inputs by one rounding step, to see what rounding alone can do."""


class ChainParams(msgspec.Struct, array_like=True, frozen=True):
    """What the decode scheme adds to a nonce.

    Its arrays are packed as bytes, which are quick to send and to upload.
    """

    max_tokens: int
    route_seeds: list[bytes]
    """Per pipeline stage, a uint32 seed for each of its MoE gates."""
    claimed: bytes = b""
    """In a validation, the prover's point for each step."""


class Window(msgspec.Struct, array_like=True, frozen=True):
    """When a round's nonce is paid. Times are in seconds from the round's start."""

    serial: int
    """It counts the server's rounds."""
    elapsed: float
    """When the nonce was sent to the engine."""
    closes: tuple[float, ...]
    """When the window is likely to close, soonest first."""


class NonceParams(msgspec.Struct, array_like=True, frozen=True):
    """A nonce's seeds. The API server hashes them, which spares the workers."""

    block_hash: str
    """It seeds the layers' reflections."""
    seq_len: int
    input_seeds: list[int]
    token_seed: int
    pick_seed: int
    rotation_seeds: list[int]
    chain: ChainParams | None = None
    way: Way = Way()
    awaits_next: bool = False
    """Hold it back until the next probe has come, so that they start in one step."""
    is_urgent: bool = False
    """A vote or a waiting caller depends on it, so it goes before a round's nonces."""
    window: Window | None = None
    """Only a round's nonces have one."""

    @property
    def k_dim(self) -> int:
        return len(self.rotation_seeds) + 1

    @property
    def num_positions(self) -> int:
        return self.seq_len + (self.chain.max_tokens if self.chain else 0)

    @property
    def step_key(self) -> tuple[str, int | None, Way]:
        """Nonces share a step only if they share reflections, head and way."""
        return self.block_hash, None if self.chain else self.k_dim, self.way
