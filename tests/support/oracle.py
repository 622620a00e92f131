"""Both schemes over Transformers, written plainly. Shares no code with `vllm`."""

import base64
import hashlib
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

_HEX = (Path(__file__).parents[2] / "vllm/poc/codebook.hex").read_text()
CODEBOOK = np.tile(np.frombuffer(bytes.fromhex(_HEX), "<f4").reshape(16, 16), 16)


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


def picked(last, pick_seed, k):
    order = np.argsort(mix(np.arange(len(last)), pick_seed))
    return (last / (last.norm() + 1e-8))[[*sorted(order[: k - 1]), order[k - 1]]]


def project(last, block_hash, public_key, nonce, k_dim):
    prefix = f"{block_hash}_{public_key}_nonce_{nonce}"
    x = picked(last, seed(f"{prefix}_pick_{k_dim}"), k_dim)
    for j in range(k_dim - 1):
        x = reflect(x, f"{prefix}_haar_hh_{k_dim}_{j}")
    return x / (x.norm() + 1e-8)


def step_seed(base, previous, step, salt):
    key = (previous * 0x9E3779B1 + step * 0x85EBCA77 + salt) % 2**32
    return int(mix([key], base)[0])


class _SeededGate(torch.overrides.TorchFunctionMode):
    """Replaces the product with a gate's weight, wherever the model computes it."""

    def __init__(self, weight, logits):
        super().__init__()
        self.weight, self.logits = weight, logits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and args[1].equal(self.weight):
            return self.logits.expand_as(result)
        return result


class Oracle:
    def __init__(self, model):
        config = transformers.AutoConfig.from_pretrained(model)
        auto = transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config"):
            auto = transformers.AutoModelForImageTextToText
        self.model = auto.from_pretrained(model, dtype=torch.float32).eval()
        self.decoder = self.model.get_decoder()
        # The prefill scheme looks for layers only here, so it leaves wrappers alone.
        paths = {"model.layers", "transformer.h", "layers"}
        self.prefill_reflects = bool(paths & dict(self.model.named_modules()).keys())

    @contextmanager
    def _reflecting(self, prefix):
        def hook(index, layer, args, output):
            text = f"{prefix}_layer_{index}_householder"
            if isinstance(output, tuple):
                return (reflect(output[0], text), *output[1:])
            return reflect(output, text)

        with ExitStack() as hooks:
            for index, layer in enumerate(self.decoder.layers):
                hooks.enter_context(layer.register_forward_hook(partial(hook, index)))
            yield

    @contextmanager
    def _reading(self, keys, id_seed):
        """Seeded token ids, for layers that route by them."""

        def hook(layer, args, kwargs):
            ids = mix(keys, id_seed) % self.decoder.config.vocab_size
            return args, kwargs | {"input_ids": torch.from_numpy(ids).long()[None]}

        with ExitStack() as hooks:
            if self.decoder.config.model_type == "deepseek_v4":
                for layer in self.decoder.layers:
                    handle = layer.register_forward_pre_hook(hook, with_kwargs=True)
                    hooks.enter_context(handle)
            yield

    def _embeds(self, text, seq_len, stronger=False):
        size = seq_len * self.decoder.config.hidden_size
        return torch.from_numpy(inputs(text, size, stronger)).view(1, seq_len, -1)

    @torch.no_grad()
    def artifacts(
        self, nonces, block_hash, public_key, seq_len, k_dim=12, poc_stronger_rng=False
    ):
        result = []
        for nonce in nonces:
            text = f"{block_hash}_{public_key}_nonce{nonce}"
            embeds = self._embeds(text, seq_len, poc_stronger_rng)
            with (
                self._reflecting(block_hash)
                if self.prefill_reflects
                else nullcontext(),
                self._reading(range(seq_len), seed(f"{text}_input_ids")),
            ):
                states = self.decoder(inputs_embeds=embeds, use_cache=False)[0]
            vector = project(states[0, -1], block_hash, public_key, nonce, k_dim)
            text = base64.b64encode(vector.numpy().astype("<f2").tobytes()).decode()
            result.append({"nonce": nonce, "vector_b64": text})
        return result

    @contextmanager
    def _routing(self, block_hash, nonce, step):
        gates = [
            module.weight
            for name, module in self.decoder.named_modules()
            if name.endswith(".gate") and not hasattr(module, "tid2eid")
        ]
        with ExitStack() as modes:
            for j, weight in enumerate(gates):
                top_k = self.decoder.config.num_experts_per_tok
                text = f"{block_hash}_n{nonce}_route_layer_{j}"
                start = int(mix([step], seed(text))[0]) % len(weight)
                logits = torch.full([len(weight)], -10000.0)
                for r in range(top_k):
                    logits[(start + r) % len(weight)] = 100 + top_k - r
                modes.enter_context(_SeededGate(weight, logits))
            yield

    @torch.no_grad()
    def chain(
        self,
        nonce,
        block_hash,
        public_key,
        seq_len,
        max_tokens,
        claimed=None,
        per_nonce_reflection=False,
    ):
        """The points that were fed, our own or else `claimed`, and their margins."""
        text = f"{block_hash}_{public_key}_nonce{nonce}"
        embeds, cache = self._embeds(text, seq_len), None
        pick_seed = seed(f"{block_hash}_{public_key}_nonce_{nonce}_pick_256_decode0")
        prefix = f"{block_hash}_nonce{nonce}" if per_nonce_reflection else block_hash
        ids = range(seq_len), seed(f"{text}_input_ids")
        points, margins = [], []
        for step in range(max_tokens + 1):
            if step:
                seeded = partial(step_seed, seed(text), points[-1], step)
                embeds = torch.from_numpy(normal(seeded(0x0D), embeds.shape[-1]))
                embeds, pick_seed = embeds.view(1, 1, -1), seeded(0x91)
                ids = [0], seeded(0x57)
            with (
                self._reflecting(prefix),
                self._routing(block_hash, nonce, step),
                self._reading(*ids),
            ):
                output = self.decoder(inputs_embeds=embeds, cache=cache, use_cache=True)
            cache = output.cache
            q = picked(output.last_hidden_state[0, -1], pick_seed, 256)
            scores = CODEBOOK @ (q / (q.norm() + 1e-8)).numpy()
            points.append(claimed[step] if claimed else int(scores.argmax()))
            margins.append(float(scores.max() - scores[points[-1]]))
        return points, margins

    @torch.no_grad()
    def greedy(self, prompt, max_tokens):
        tokens = list(prompt)
        for _ in range(max_tokens):
            logits = self.model(torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
        return tokens[len(prompt) :]


def vector(artifact):
    return np.frombuffer(base64.b64decode(artifact["vector_b64"]), "<f2").astype(float)


def distances(ours, theirs):
    assert ours
    assert [a["nonce"] for a in ours] == [a["nonce"] for a in theirs]
    pairs = zip(ours, theirs, strict=True)
    return [np.linalg.norm(vector(a) - vector(b)) for a, b in pairs]


def worst_distance(ours, theirs):
    return np.max(distances(ours, theirs))
