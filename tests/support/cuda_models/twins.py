"""Torch forms of the kernels that both models have."""

from functools import wraps
from typing import ClassVar

import torch
from torch.nn.functional import rms_norm
from torch.utils._pytree import tree_map_only

from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_delayed_torch


class Twinned:
    """Replaces `owner.name`, which runs Triton, with a choice of that or its twin."""

    use_twins = False
    every: ClassVar = []

    def __init__(self, owner, name, twin):
        self.name, self.num_interpreted = name, 0
        self._real, self._twin = getattr(owner, name), twin
        self.every.append(self)
        setattr(owner, name, self)

    def _choose(self, real):
        self.num_interpreted += not self.use_twins
        return self._twin if self.use_twins else real

    def __call__(self, *args, **kwargs):
        return self._choose(self._real)(*args, **kwargs)

    def __getitem__(self, grid):
        return self._choose(self._real[grid])


def in_float32(function):
    """As a kernel does: it widens its inputs, and rounds its result like the first."""

    def widen(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor

    @wraps(function)
    def widened(first, *rest):
        given = tree_map_only(torch.Tensor, widen, (first, *rest))
        return function(*given).to(first.dtype)

    return widened


@in_float32
def norm(x, weight, eps):
    return rms_norm(x, x.shape[-1:], weight, eps)


def q_kv_norms(q, kv, q_weight, kv_weight, eps):
    return norm(q, q_weight, eps), norm(kv, kv_weight, eps)


streams_after = mhc_post_torch


def streams_before(residual, *mixing, norm_weight, norm_eps, n_splits=1, tile_n=1):
    """Upstream's reference for the mix of the four streams, and then the norm."""
    post, comb, _, pre = mhc_pre_delayed_torch(residual, *mixing)
    x = (pre.unsqueeze(-1) * residual).sum(1).to(residual.dtype)
    return post, comb, norm(x, norm_weight, norm_eps)


def streams_between(x, residual, post, comb, *mixing, **options):
    residual = streams_after(x, residual, post, comb)
    return residual, *streams_before(residual, *mixing, **options)


def first_indices(counts, out):
    """`0, 1, ..., count - 1` in each row, and then -1."""
    columns = torch.arange(out.shape[1])
    out[: len(counts)] = torch.where(columns < counts.unsqueeze(-1), columns, -1)
    return out[: len(counts)]


def slots_of(indices, block_tables, block_size):
    """Where a paged cache keeps these entries of each row's request. -1 stays."""
    blocks = block_tables.gather(1, indices.clamp(min=0).long() // block_size)
    return torch.where(indices < 0, -1, blocks * block_size + indices % block_size)


def read(cache, slots):
    return cache[slots // cache.shape[1], slots % cache.shape[1]]


def write(cache, slots, rows):
    slots, rows = slots[slots >= 0], rows[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows.to(cache.dtype)


def attend(q, sources, scale, sinks=None):
    """Each row of `q` to its slots of each `(cache, slots)`. A key is its own value."""
    keys, masks = [], []
    for cache, slots in sources:
        slots = slots[:, (slots >= 0).any(0)]
        used, columns = slots.unique(return_inverse=True)
        mask = torch.zeros(len(q), len(used), dtype=torch.bool)
        masks.append(mask.scatter_(1, columns, True)[:, used >= 0])
        keys.append(read(cache, used[used >= 0]))
    keys, mask = torch.cat(keys), torch.cat(masks, 1).unsqueeze(1)
    return _weigh(q, keys, mask, scale, sinks)


@in_float32
def _weigh(q, keys, mask, scale, sinks):
    scores = (q @ keys.T * scale).masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.unsqueeze(-1))
    return (scores - total).exp() @ keys
