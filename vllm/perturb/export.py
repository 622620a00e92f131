"""Write perturbed weights as a Hugging Face checkpoint.

The model is loaded as a server would load it, less the KV cache, and each tensor is
read back from the ranks. So the checkpoint holds the very bits that would be served.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.perturb.replies import Coverage, results
from vllm.perturb.state import Recipe, steps_of
from vllm.transformers_utils.repo_utils import hf_api
from vllm.v1.executor import Executor

SHARD_BYTES = 2 << 30
_INDEX = "model.safetensors.index.json"
_RECIPE = "perturbation.json"
_SIDE_FILES = [
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
    "*.tiktoken",
    "*.py",
    "LICENSE*",
]

Tensors = dict[str, torch.Tensor]
OnRanks = Callable[..., list[Any]]


def _shards(
    weights: Iterable[tuple[str, torch.Tensor]], limit: int
) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    yield shard


def _overlay(shard: Tensors, on_ranks: OnRanks, coverage: Coverage) -> None:
    """Replace what the ranks hold of `shard`, in the dtype that they hold it in."""
    copies: dict[str, list[str]] = {}
    for name in shard:
        copies.setdefault(coverage.same_as.get(name, name), []).append(name)
    for pieces in on_ranks("read", list(copies)):
        for piece, values in pieces:
            for name in copies[piece.name]:
                shard[name] = shard[name].to(values.dtype)
                piece.in_checkpoint(shard[name]).copy_(values)


def write_weights(
    folder: Path,
    weights: Iterable[tuple[str, torch.Tensor]],
    on_ranks: OnRanks,
    coverage: Coverage,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    parts: list[list[str]] = []
    size = 0
    for shard in _shards(weights, shard_bytes):
        _overlay(shard, on_ranks, coverage)
        save_file(shard, folder / str(len(parts)), {"format": "pt"})
        parts.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    files: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{len(parts):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    if homeless := coverage.touched - files.keys():
        raise ValueError(
            f"{min(homeless)} is perturbed, but is no tensor of this checkpoint"
        )
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _copy_side_files(folder: Path, config: VllmConfig, dtype: str) -> None:
    model = config.model_config
    source = Path(model.model)
    if not source.is_dir():
        source = Path(
            hf_api().snapshot_download(
                model.model, revision=model.revision, allow_patterns=_SIDE_FILES
            )
        )
    if (source / "params.json").exists() and config.load_config.load_format in (
        "auto",
        "mistral",
    ):
        raise ValueError(
            "Mistral's format names its tensors differently: serve and export with "
            "--load-format safetensors"
        )
    for path in (path for pattern in _SIDE_FILES for path in source.glob(pattern)):
        if not path.name.endswith(".index.json") and path.name != "params.json":
            shutil.copyfile(path, folder / path.name)
    described = json.loads((folder / "config.json").read_text())
    for part in (described, *described.values()):
        if isinstance(part, dict):
            part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, dtype)
    (folder / "config.json").write_text(json.dumps(described, indent=2) + "\n")


def export(config: VllmConfig, recipe: Recipe, output: Path) -> Coverage:
    """`output` appears whole or not at all."""
    assert config.perturb_config is not None
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".export-") as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        _copy_side_files(folder, config, recipe.dtype)
        (folder / _RECIPE).write_text(recipe.model_dump_json(indent=2) + "\n")
        executor = Executor.get_class(config)(config)

        def on_ranks(*call: Any) -> list[Any]:
            return results(executor.collective_rpc("perturb_rpc", args=call))

        try:
            coverage = Coverage.of(on_ranks("describe"), config.perturb_config)
            for terms in recipe.stored:
                on_ranks("write", steps_of(terms))
                on_ranks("store")
            on_ranks("write", steps_of(recipe.terms))
            loader = DefaultModelLoader(config.load_config)
            weights = loader.get_all_weights(config.model_config, torch.nn.Module())
            write_weights(folder, weights, on_ranks, coverage)
        finally:
            executor.shutdown()
        folder.rename(output)
    return coverage
