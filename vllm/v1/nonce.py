"""What makes an engine request a nonce of Proof of Compute.

It stands outside `vllm.poc` because upstream's request types name it, and that package
loads only with `--enable-poc`. It is a field of the engine request and not of the
sampling parameters, so no inference route can set it.
"""

import msgspec


class NonceParams(msgspec.Struct, array_like=True, frozen=True):
    """The API server hashes the seeds, which keeps that work off the workers."""

    block_hash: str
    seq_len: int
    input_seeds: list[int]
    token_seed: int
    pick_seed: int
    rotation_seeds: list[int]

    @property
    def k_dim(self) -> int:
        return len(self.rotation_seeds) + 1

    @property
    def step_key(self) -> tuple[str, int]:
        """Nonces share a step only if they share reflections and a vector length."""
        return self.block_hash, self.k_dim
