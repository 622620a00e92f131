"""The prefill scheme over Transformers, written plainly. Shares no code with `vllm`."""

import base64
import hashlib
from functools import partial

import numpy as np
import torch
import transformers


def seed(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big")


def mix(keys, seed):
    u = np.uint32
    k = np.asarray(keys, u) * u(0xCC9E2D51)
    k = (k << u(15) | k >> u(17)) * u(0x1B873593)
    h = k ^ u(seed)
    h = (h << u(13) | h >> u(19)) * u(5) + u(0xE6546B64)
    h = (h ^ h >> u(16)) * u(0x85EBCA6B)
    h = (h ^ h >> u(13)) * u(0xC2B2AE35)
    return h ^ h >> u(16)


def normal(seed, m):
    p = -(-m // 2)
    u = mix(np.arange(2 * p), seed).astype(np.float32) / np.float32(2**32)
    r = np.sqrt(-2 * np.log(np.maximum(u[:p], 1e-10)))
    t = np.float32(2 * np.pi) * u[p:]
    return np.concatenate([r * np.cos(t), r * np.sin(t)])[:m]


def inputs(text, size, stronger):
    if not stronger:
        return normal(seed(text), size)
    digest = hashlib.sha256(text.encode()).digest()
    g = -(-size // 8)
    parts = [
        normal(int.from_bytes(digest[4 * i : 4 * i + 4], "big"), min(g, size - i * g))
        for i in range(8)
        if i * g < size
    ]
    return np.concatenate(parts)


def reflect(x, text):
    v = torch.from_numpy(normal(seed(text), x.shape[-1]))
    v = v / v.norm()
    return x - 2 * (x * v).sum(-1, keepdim=True) * v


def project(last, block_hash, public_key, nonce, k_dim):
    prefix = f"{block_hash}_{public_key}_nonce_{nonce}"
    order = np.argsort(mix(np.arange(len(last)), seed(f"{prefix}_pick_{k_dim}")))
    x = (last / (last.norm() + 1e-8))[[*sorted(order[: k_dim - 1]), order[k_dim - 1]]]
    for j in range(k_dim - 1):
        x = reflect(x, f"{prefix}_haar_hh_{k_dim}_{j}")
    return x / (x.norm() + 1e-8)


class Oracle:
    def __init__(self, model):
        config = transformers.AutoConfig.from_pretrained(model)
        auto = transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config"):
            auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(model, dtype=torch.float32).eval()
        self.decoder = self.model.get_decoder()

    @torch.no_grad()
    def artifacts(
        self, nonces, block_hash, public_key, seq_len, k_dim=12, poc_stronger_rng=False
    ):
        def hook(index, layer, args, output):
            text = f"{block_hash}_layer_{index}_householder"
            if isinstance(output, tuple):
                return (reflect(output[0], text), *output[1:])
            return reflect(output, text)

        hooks = [
            layer.register_forward_hook(partial(hook, index))
            for index, layer in enumerate(self.decoder.layers)
        ]
        size = seq_len * self.decoder.config.hidden_size
        result = []
        for nonce in nonces:
            x = inputs(
                f"{block_hash}_{public_key}_nonce{nonce}", size, poc_stronger_rng
            )
            embeds = torch.from_numpy(x).view(1, seq_len, -1)
            states = self.decoder(
                inputs_embeds=embeds, use_cache=False
            ).last_hidden_state
            vector = project(states[0, -1], block_hash, public_key, nonce, k_dim)
            text = base64.b64encode(vector.numpy().astype("<f2").tobytes()).decode()
            result.append({"nonce": nonce, "vector_b64": text})
        for handle in hooks:
            handle.remove()
        return result

    @torch.no_grad()
    def greedy(self, prompt, max_tokens):
        tokens = list(prompt)
        for _ in range(max_tokens):
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
        return tokens[len(prompt) :]


def vector(artifact):
    return np.frombuffer(base64.b64decode(artifact["vector_b64"]), "<f2").astype(float)


def worst_distance(ours, theirs):
    assert ours
    assert [a["nonce"] for a in ours] == [a["nonce"] for a in theirs]
    pairs = zip(ours, theirs, strict=True)
    return np.max([np.linalg.norm(vector(a) - vector(b)) for a, b in pairs])
