"""The tiny checkpoints that the servers load, and the oracle's view of each."""

import json
import re
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.perturb import checkpoints
from tests.support import tiny_models
from tests.support.checks import MARGIN_TOLERANCE
from tests.support.data import TOLERANCE
from tests.support.oracle import Oracle
from tools.common import cache_dir, fingerprint, once

Tensors = dict[str, torch.Tensor]
FP8_BLOCK = 128
SCALES = "_scale_inv"
# Every further layer would add to the compile time and to the rounding errors.
_NUM_LAYERS = 2


class Limits(NamedTuple):
    """How far a right server may be from the oracle, which computes in float32."""

    vector: float
    margin: float
    logprob: float


FLOAT32 = Limits(TOLERANCE, MARGIN_TOLERANCE, 1e-3)
# docs/gpu-check.md gives the measurements behind these two.
BFLOAT16 = Limits(0.05, 0.005, 0.15)
FP8 = Limits(0.2, 0.02, 0.6)


def _pin_routing(tensors: Tensors) -> Tensors:
    """Make each layer prefer two experts, by more than rounding can overturn.

    A token that rounding sends to another expert is as far off as after a real fault.
    The decode scheme's seeded routing is stronger still, and visits every expert.
    """
    for index, name in enumerate(sorted(tensors)):
        if name.endswith("e_score_correction_bias"):
            tensors[name] = torch.tensor([0.8, 0.8, 0, 0]).roll(index)
        elif name.endswith(".gate.weight"):
            tensors[name] = tensors[name] / 4
    return tensors


def _in_bfloat16(tensors: Tensors) -> Tensors:
    return {name: t.bfloat16() for name, t in _pin_routing(tensors).items()}


def _in_fp8(tensors: Tensors) -> Tensors:
    tensors = _in_bfloat16(tensors)
    for name in [n for n in tensors if re.search(r"(_proj|\.w[123])\.weight$", n)]:
        # Random blocks would all get one scale, which would hide a misplaced one.
        weight = tensors[name].float()
        gains = 0.5 + torch.rand([size // FP8_BLOCK for size in weight.shape])
        weight *= checkpoints.spread(gains, weight.shape, FP8_BLOCK)
        tensors[name], tensors[name + SCALES] = checkpoints.to_fp8(weight, FP8_BLOCK)
    return tensors


class Model(NamedTuple):
    family: str
    dtype: str
    limits: Limits
    convert: Callable[[Tensors], Tensors] = dict
    changes: dict[str, Any] | None = None

    def save(self) -> str:
        """Always in one place, on which vLLM's cache of compiled code depends."""

        def make(folder: Path) -> None:
            changes = {"num_hidden_layers": _NUM_LAYERS, **(self.changes or {})}
            source = tiny_models.save(self.family, folder / "plain", **changes)
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                tensors = self.convert(checkpoints.read(source))
            config: dict[str, Any] = {"dtype": self.dtype}
            if any(name.endswith(SCALES) for name in tensors):
                config["quantization_config"] = {
                    "quant_method": "fp8",
                    "activation_scheme": "dynamic",
                    "weight_block_size": [FP8_BLOCK] * 2,
                }
            checkpoints.rewrite(source, folder / self.family, tensors, **config)

        sources = [Path(__file__), Path(tiny_models.__file__)]
        key = fingerprint(sources, version("torch"), version("transformers"))
        return str(once(cache_dir() / "gpu-check" / key / self.family, make))


MODELS = {
    "dense": Model(
        "qwen3",
        "float32",
        FLOAT32,
        changes={"layer_types": ["full_attention"] * _NUM_LAYERS},
    ),
    "moe": Model("qwen3_moe", "float32", FLOAT32),
    # A GPU has no MLA kernel for float32.
    "mla": Model(
        "deepseek_v3",
        "bfloat16",
        BFLOAT16,
        _in_bfloat16,
        {"initializer_range": 0.06, "first_k_dense_replace": 1},
    ),
    "fp8": Model(
        "minimax_m2", "bfloat16", FP8, _in_fp8, {"head_dim": 128, "rotary_dim": 128}
    ),
}


def widened(tensors: Tensors) -> Tensors:
    """The weights that a checkpoint stands for, in float32."""
    plain = {n: t.float() for n, t in tensors.items() if not n.endswith(SCALES)}
    for name, weight in plain.items():
        if (scales := tensors.get(name + SCALES)) is not None:
            plain[name] = weight * checkpoints.spread(scales, weight.shape, FP8_BLOCK)
    return plain


def oracle_of(checkpoint: str, tensors: Tensors) -> Oracle:
    """The oracle of a checkpoint's architecture, with these tensors in it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        checkpoints.rewrite(checkpoint, folder, widened(tensors))
        config = json.loads((folder / "config.json").read_text())
        config.pop("quantization_config", None)
        (folder / "config.json").write_text(json.dumps(config))
        return Oracle(folder)
