"""FP8 checkpoints, and what a perturbed checkpoint should hold."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm.perturb.kernels.blocks import name_key
from vllm.perturb.kernels.twins import normal

FP8 = torch.float8_e4m3fn


def read(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: t for file in files for name, t in load_file(file).items()}


def rewrite(source, folder, tensors, **config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def spread(scale, shape, block):
    """A scale for each element."""
    if scale.numel() == 1:
        return scale.reshape(())
    wide = scale.repeat_interleave(block, -2).repeat_interleave(block, -1)
    return wide[..., : shape[-2], : shape[-1]]


def to_fp8(weight, block=None):
    size = weight.abs()
    if block:
        size = torch.nn.functional.max_pool2d(size[None], block, ceil_mode=True)[0]
    scale = (size if block else size.max()) / 448
    return (weight / spread(scale, weight.shape, block)).to(FP8), scale


def quantise(source, folder, block=None):
    """Every projection in FP8 but the first layer's, which stay as they are."""
    tensors, kept = read(source), []
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        if re.search(r"layers\.0\.", name):
            kept.append(name.removesuffix(".weight"))
        else:
            scale_name = name + ("_scale_inv" if block else "_scale")
            tensors[name], tensors[scale_name] = to_fp8(tensors[name], block)
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "ignored_layers": kept,
    } | ({"weight_block_size": [block, block]} if block else {})
    return rewrite(source, folder, tensors, quantization_config=method)


def perturbed(tensors, steps, skip="_scale", block=None, dtype=None):
    """Whole tensors at a time, knowing nothing of how a model cuts and fuses them."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        if re.search(skip, name):
            continue
        index = torch.arange(tensor.numel()).view(tensor.shape)
        delta = sum(
            sigma * normal(seed, name_key(name), index) for seed, sigma in steps
        )
        if tensor.dtype == FP8:
            scale = tensors[name + ("_scale_inv" if block else "_scale")]
            total = tensor.float() + delta / spread(scale, tensor.shape, block)
            result[name] = total.clamp(-448, 448).to(FP8)
        else:
            served = tensor.dtype if "_scale" in name else (dtype or tensor.dtype)
            result[name] = (tensor.to(served).float() + delta).to(served)
    return result


def with_its_tower(llava, folder):
    """vLLM reads the names of published checkpoints, not those of Transformers."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in read(llava).items()
    }
    return rewrite(llava, folder, tensors)
