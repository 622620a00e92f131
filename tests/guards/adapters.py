"""A random LoRA adapter, large enough to change a tiny model's answers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8


def save(model, folder, seed):
    rng, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(Path(model, "model.safetensors")).items()):
        if name.endswith("v_proj.weight"):
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            rows, columns = weight.shape
            for half, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
                tensors[f"{stem}.lora_{half}.weight"] = torch.randn(
                    shape, generator=rng
                )
    save_file(tensors, Path(folder, "adapter_model.safetensors"))
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": ["v_proj"]}
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
