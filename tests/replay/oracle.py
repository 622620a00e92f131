"""The network's noise and race in NumPy. It shares no code with the product."""

import numpy as np


def exponentials(seed, step, vocab_size):
    low = np.uint64(2**32 - 1)
    key = [seed % 2**32, seed % 2**64 // 2**32]
    counter = np.zeros((4, vocab_size), np.uint64)
    counter[0], counter[2] = step, np.arange(vocab_size)
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = np.stack(
            [
                (second >> 32) ^ counter[1] ^ key[0],
                second & low,
                (first >> 32) ^ counter[3] ^ key[1],
                first & low,
            ]
        )
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    uniform = counter[0].astype(np.float32) / np.float32(2**32) + np.float32(2**-33)
    return np.where(uniform >= 1 - 2**-24, 2**-24, -np.log(uniform.astype(float)))


def scores(logits, seed):
    """An answer's processed logits, a row for each token, with their noise."""
    noise = [-np.log(exponentials(seed, t, len(row))) for t, row in enumerate(logits)]
    return np.asarray(logits, float) + noise
