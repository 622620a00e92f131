"""The protocol in plain eager torch: forward hooks, and inputs one nonce at a time.

FROZEN. It is what our speed is measured against, so it must never be tuned, and it
shares no code with the product. A test checks its results.
"""

import hashlib
import math
from functools import partial
from typing import Any

import torch

MASK = 0xFFFFFFFF


def mix(keys: torch.Tensor, seed: int) -> torch.Tensor:
    k = keys * 0xCC9E2D51 & MASK
    k = ((k << 15 | k >> 17) & MASK) * 0x1B873593 & MASK
    h = k ^ seed
    h = ((h << 13 | h >> 19) & MASK) * 5 + 0xE6546B64 & MASK
    h = (h ^ h >> 16) * 0x85EBCA6B & MASK
    h = (h ^ h >> 13) * 0xC2B2AE35 & MASK
    return h ^ h >> 16


def normal(seed: int, count: int, device: torch.device) -> torch.Tensor:
    pairs = (count + 1) // 2
    u = mix(torch.arange(2 * pairs, device=device), seed).float() / 2**32
    r = torch.sqrt(-2 * torch.log(u[:pairs].clamp(min=1e-10)))
    t = 2 * math.pi * u[pairs:]
    return torch.cat([r * torch.cos(t), r * torch.sin(t)])[:count]


def inputs(seeds: list[int], size: int, device: torch.device) -> torch.Tensor:
    share = -(-size // len(seeds))
    starts = range(0, size, share)
    parts = [
        normal(s, min(share, size - i), device)
        for s, i in zip(seeds, starts, strict=False)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def unit(seed: int, count: int, device: torch.device) -> torch.Tensor:
    v = normal(seed, count, device)
    return v / v.norm()


def reflect(x: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return x - 2 * (x * v).sum(-1, keepdim=True) * v


def project(
    last: torch.Tensor, pick_seed: int, rotation_seeds: list[int]
) -> torch.Tensor:
    k = len(rotation_seeds) + 1
    scores = mix(torch.arange(len(last), device=last.device), pick_seed)
    lowest = scores.topk(k, largest=False).indices
    x = last.float()
    x = (x / (x.norm() + 1e-8))[torch.cat([lowest[:-1].sort().values, lowest[-1:]])]
    for seed in rotation_seeds:
        x = reflect(x, unit(seed, k, x.device))
    return x / (x.norm() + 1e-8)


class BaselineWorker:
    """Takes the PoC worker's place in a runner, so the rest is the same engine."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.width = runner.model_config.get_hidden_size()
        self.layers = runner.model.model.layers
        self.vectors: dict[str, list[torch.Tensor]] = {}
        self.whole_inputs: dict[str, torch.Tensor] = {}
        self.nonces: dict[str, Any] = {}
        self.active, self.is_eager, self.graph_stats = False, True, None

    def begin_step(self, step: Any) -> bool:
        self.nonces |= step.poc or {}
        self.active = step.poc is not None
        return self.active

    def _layer_vectors(self, block_hash: str) -> list[torch.Tensor]:
        if block_hash not in self.vectors:
            texts = (
                f"{block_hash}_layer_{i}_householder" for i in range(len(self.layers))
            )
            seeds = (
                int.from_bytes(hashlib.sha256(t.encode()).digest()[:4]) for t in texts
            )
            vectors = (unit(seed, self.width, self.runner.device) for seed in seeds)
            self.vectors[block_hash] = [v.to(self.runner.dtype) for v in vectors]
        return self.vectors[block_hash]

    def forward(self, model_inputs: dict[str, Any], batch: Any, _: Any = None) -> Any:
        from vllm.forward_context import get_forward_context

        get_forward_context().skip_compiled = True
        chunks = []
        for index, req_id in enumerate(batch.req_ids):
            nonce = self.nonces[req_id]
            whole = self.whole_inputs.pop(req_id, None)
            if whole is None:
                whole = inputs(
                    nonce.input_seeds, nonce.seq_len * self.width, self.runner.device
                )
                whole = whole.view(-1, self.width).to(self.runner.dtype)
            start = batch.num_computed_tokens_np[index]
            end = start + batch.num_scheduled_tokens[index]
            chunks.append(whole[start:end])
            if end < nonce.seq_len:
                self.whole_inputs[req_id] = whole

        def hook(v: torch.Tensor, layer: Any, args: Any, output: Any) -> Any:
            if isinstance(output, tuple):
                return (reflect(output[0], v), reflect(output[1], v), *output[2:])
            return reflect(output, v)

        vectors = self._layer_vectors(nonce.block_hash)
        hooks = [
            layer.register_forward_hook(partial(hook, v))
            for layer, v in zip(self.layers, vectors, strict=True)
        ]
        if num_padded := batch.num_tokens_after_padding - batch.num_tokens:
            chunks.append(chunks[0].new_zeros(num_padded, self.width))
        changes = {"input_ids": None, "inputs_embeds": torch.cat(chunks)}
        output = self.runner.model(**model_inputs | changes)
        for handle in hooks:
            handle.remove()
        return output

    def sample(self, hidden_states: torch.Tensor, batch: Any) -> Any:
        from vllm.v1.results import StepResults
        from vllm.v1.worker.gpu.sample.output import SamplerOutput

        nonces = [self.nonces[req_id] for req_id in batch.req_ids]
        rows = zip(hidden_states[batch.logits_indices], nonces, strict=True)
        vectors = torch.stack(
            [project(h, n.pick_seed, n.rotation_seeds) for h, n in rows]
        )
        done = (
            batch.num_computed_tokens_np + batch.num_scheduled_tokens
            >= batch.prefill_len_np
        )
        num_sampled = torch.tensor(done, dtype=torch.int32, device=vectors.device)
        zeros = torch.zeros_like(num_sampled)
        tokens = zeros.long()[:, None]
        results = StepResults(nonces=vectors)
        return (
            SamplerOutput(tokens, None, None, num_sampled, zeros, results=results),
            num_sampled,
            zeros,
        )
