"""The Philox4x32-10 generator in plain torch.

Users hold seeds for it, so it may never change.
Unsigned 32-bit words are held in int64, whose products wrap harmlessly.
"""

import torch

_MASK = 0xFFFFFFFF


def philox(
    seed: int | torch.Tensor, group: torch.Tensor, name: int | torch.Tensor
) -> list[torch.Tensor]:
    """The four words for the key `seed` and the counter (`group`, `name`).

    Each argument is 64 bits, the low word first. Tensors broadcast.
    """
    a, b = group & _MASK, group >> 32 & _MASK
    zeros = torch.zeros_like(a)
    c, d = zeros + (name & _MASK), zeros + (name >> 32 & _MASK)
    for step in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a = ((q >> 32) ^ b ^ ((seed & _MASK) + step * 0x9E3779B9)) & _MASK
        c = ((p >> 32) ^ d ^ ((seed >> 32) + step * 0xBB67AE85)) & _MASK
        b, d = q & _MASK, p & _MASK
    return [a, b, c, d]
