"""Low-rank noise as docs/perturbation.md defines it. It shares no code with vllm/."""

import hashlib
import math
import re

import numpy as np
import torch
import transformers as hf

from tests.perturb import checkpoints

# The projections of attention, of dense layers and of experts in the tiny models.
MOVED = r"(?<!kv_b)_proj\w*\.weight$|\.w[123]\.weight$"


def _philox(key, counter):
    key = [key % 2**32, key >> 32]
    for _ in range(10):
        p, q = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [
            q >> 32 ^ counter[1] ^ key[0],
            q % 2**32,
            p >> 32 ^ counter[3] ^ key[1],
            p % 2**32,
        ]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def signs(seed, name, component, side, count):
    digest = hashlib.sha256(name.encode()).digest()
    low, high = (int.from_bytes(digest[at : at + 4], "little") for at in (0, 4))
    words = [
        word
        for group in range(math.ceil(count / 128))
        for word in _philox(seed, [group, 2**30 + 2 * component + side, low, high])
    ]
    bits = np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little")
    return torch.from_numpy(1.0 - 2.0 * bits[:count])


def noise(name, shape, terms):
    """What `terms`, as the routes take them, add to one tensor, in float64."""
    count, (height, width) = math.prod(shape[:-2]), shape[-2:]
    total = torch.zeros(count, height, width, dtype=torch.float64)
    for term in terms:
        seed, rank = term["seed"], term["rank"]
        scale = term["sigma"] * (-1 if term.get("negate") else 1) / math.sqrt(rank)
        for j in range(rank):
            down = signs(seed, name, j, 0, count * height).view(count, height, 1)
            across = signs(seed, name, j, 1, count * width).view(count, 1, width)
            total.baddbmm_(down, across, alpha=scale)
    return total.view(shape)


def merged(tensors, terms):
    return {
        name: (tensor + noise(name, tensor.shape, terms)).to(tensor.dtype)
        if re.search(MOVED, name)
        else tensor
        for name, tensor in tensors.items()
    }


def kept(before, after, intended):
    """The share of `intended` that the change holds, and its error over that size."""
    moved, wanted = (
        torch.cat([each(name).flatten() for name in intended])
        for each in (lambda n: after[n].double() - before[n].double(), intended.get)
    )
    error = (moved - wanted).norm() / wanted.norm()
    return float(moved @ wanted / (wanted @ wanted)), float(error)


def logprobs(model, terms, token_ids, folder):
    """Those of `token_ids[1:]`, from Transformers over the merged weights."""
    checkpoints.rewrite(model, folder, merged(checkpoints.read(model), terms))
    oracle = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(token_ids)
    with torch.no_grad():
        rows = oracle(ids[None]).logits[0, :-1].log_softmax(-1)
    return rows.gather(-1, ids[1:, None])[:, 0]
