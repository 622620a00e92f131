"""What makes an engine request a nonce of Proof of Compute.

This module is outside `vllm.poc` because upstream's request types refer to it, and that
package loads only with `--enable-poc`. `NonceParams` is a field of the engine request
and not of the sampling parameters, so no inference route can set it.
"""

import msgspec


class ChainParams(msgspec.Struct, array_like=True, frozen=True):
    """What the decode scheme adds to a nonce.

    Its arrays are packed as bytes, which are quick to send and to upload.
    """

    max_tokens: int
    route_seeds: list[bytes]
    """Per pipeline stage, a uint32 seed for each of its MoE gates."""
    claimed: bytes = b""
    """In a validation, the prover's point for each step."""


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

    @property
    def k_dim(self) -> int:
        return len(self.rotation_seeds) + 1

    @property
    def num_positions(self) -> int:
        return self.seq_len + (self.chain.max_tokens if self.chain else 0)

    @property
    def step_key(self) -> tuple[str, int | None]:
        """Nonces share a step only if they share reflections and a kind of result."""
        return self.block_hash, None if self.chain else self.k_dim
