"""Every seed of the protocol.

All nodes of the network must hash exactly these strings, so never change one.
"""

import hashlib
import struct


def _words(text: str) -> tuple[int, ...]:
    return struct.unpack(">8I", hashlib.sha256(text.encode()).digest())


def seed(text: str) -> int:
    return _words(text)[0]


def input_seeds(
    block_hash: str, public_key: str, nonce: int, stronger_rng: bool
) -> list[int]:
    """The seeds that fill equal shares of a nonce's input: one, or eight."""
    words = _words(f"{block_hash}_{public_key}_nonce{nonce}")
    return list(words if stronger_rng else words[:1])


def token_seed(block_hash: str, public_key: str, nonce: int) -> int:
    return seed(f"{block_hash}_{public_key}_nonce{nonce}_input_ids")


def layer_seed(block_hash: str, layer: int) -> int:
    return seed(f"{block_hash}_layer_{layer}_householder")


def per_nonce_block(block_hash: str, nonce: int) -> str:
    """Under `per_nonce_reflection`, `layer_seed` takes this for the block hash."""
    return f"{block_hash}_nonce{nonce}"


def pick_seed(block_hash: str, public_key: str, nonce: int, k_dim: int) -> int:
    return seed(f"{block_hash}_{public_key}_nonce_{nonce}_pick_{k_dim}")


def rotation_seeds(
    block_hash: str, public_key: str, nonce: int, k_dim: int
) -> list[int]:
    prefix = f"{block_hash}_{public_key}_nonce_{nonce}_haar_hh_{k_dim}"
    return [seed(f"{prefix}_{j}") for j in range(k_dim - 1)]


def first_point_seed(block_hash: str, public_key: str, nonce: int) -> int:
    return seed(f"{block_hash}_{public_key}_nonce_{nonce}_pick_256_decode0")


def route_seeds(block_hash: str, nonce: int, num_gates: int) -> list[int]:
    return [seed(f"{block_hash}_n{nonce}_route_layer_{j}") for j in range(num_gates)]
