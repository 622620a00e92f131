"""What makes an engine request a nonce of Proof of Compute.

It stands outside `vllm.poc` because upstream's request types name it, and that package
loads only with `--enable-poc`. It is a field of the engine request and not of the
sampling parameters, so no inference route can set it.
"""

import msgspec


class ChainParams(msgspec.Struct, array_like=True, frozen=True):
    """What the decode scheme adds. Bytes, which are quick to send and to upload."""

    max_tokens: int
    route_seeds: list[bytes]
    """Per pipeline stage, a uint32 for each of its gates."""
    claimed: bytes = b""
    """In a validation, the prover's point for each step."""


class NonceParams(msgspec.Struct, array_like=True, frozen=True):
    """The API server hashes the seeds, which keeps that work off the workers."""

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
