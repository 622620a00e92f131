"""Some layers of MiniMax at its real width, with weights that are made on the card.

Upstream's dummy weights are so small that FP8 rounds them to zero. A card multiplies
zeros faster than real numbers, and every path would agree on them.
"""

import json
import shutil
import zlib
from dataclasses import replace

import tokenizers
import torch

from benchmarks.probe import Probe
from tests.nullgpu.models import MINIMAX
from tests.support.checks import NETWORK_DECODE
from tools.common import cache_dir, fingerprint, once
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LAYER_GIB = 3.5
VOCAB_SIZE = MINIMAX.config["vocab_size"]
FLAGS = ("--load-format=lifelike", "--worker-extension-cls=tests.gpu.lifelike.Worker")
# A checkpoint's blocks reach FP8's largest number, 448, at some four deviations.
_FP8_DEVIATION = 100


class Worker(Probe):
    """A worker that is told to take this extension imports the loader with it."""


@register_model_loader("lifelike")
class Loader(DummyModelLoader):
    def load_weights(self, model, model_config):
        """Each product keeps the size of its input. Every server gets the same."""
        parameters = dict(model.named_parameters())
        for name, tensor in parameters.items():
            rng = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            if name.endswith("_scale_inv"):
                width = parameters[name.removesuffix("_scale_inv")].shape[-1]
                tensor.data.uniform_(0.75, 1.25, generator=rng)
                tensor.data /= _FP8_DEVIATION * width**0.5
            elif name.endswith("norm.weight"):
                tensor.data.normal_(1, 0.1, generator=rng)
            elif name.endswith("bias"):
                tensor.data.zero_()
            elif tensor.dtype == torch.float8_e4m3fn:
                for part in tensor.data.chunk(16):
                    drawn = torch.empty_like(part, dtype=torch.bfloat16)
                    drawn.normal_(0, _FP8_DEVIATION, generator=rng)
                    part.copy_(drawn.clamp_(-448, 448))
            elif tensor.dim() == 2:
                width = 1 if "embed" in name else tensor.shape[-1]
                tensor.data.normal_(0, width**-0.5, generator=rng)


def decode_shape(machine):
    """The network's, with fewer steps on the null GPU, which computes none of them."""
    return NETWORK_DECODE | ({"max_tokens": 4} if machine.is_null else {})


def save(num_layers):
    """A folder without weights, whose tokenizer knows every token of the model."""
    config = MINIMAX.config | {"num_hidden_layers": num_layers}
    source = replace(MINIMAX, config=config).save()

    def make(scratch):
        folder = shutil.copytree(source, scratch / "model")
        content = json.loads((source / "tokenizer.json").read_text())
        vocabulary = content["model"]["vocab"]
        vocabulary |= {each["content"]: each["id"] for each in content["added_tokens"]}
        vocabulary |= {f"Ġw{i}": i for i in range(len(vocabulary), VOCAB_SIZE)}
        filled = tokenizers.Tokenizer.from_str(json.dumps(content))
        filled.save(str(folder / "tokenizer.json"))

    key = fingerprint([], str(source), "lifelike")
    return str(once(cache_dir() / "gpu-check" / key / "model", make))
