"""Write perturbed weights as a Hugging Face checkpoint.

Each tensor is read back from the ranks: those of a running server, or of a model that
is loaded as a server would load it. So the checkpoint holds the very bits served.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.perturb.export.destination import new_folder
from vllm.perturb.export.remote import RemoteWeights
from vllm.perturb.fingerprint import fingerprint, sample_digest
from vllm.perturb.history import CHECKPOINT_VERSION
from vllm.perturb.ranks import Coverage, Listing
from vllm.perturb.state import Checkpoint, Recipe
from vllm.perturb.switcher import Switcher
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
OnRanks = Callable[..., Iterable[Any]]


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


def _save(shard: Tensors, path: Path) -> None:
    # safetensors puts a private file in this one's place, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(shard, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None
    path.chmod(mode)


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
        _save(shard, folder / str(len(parts)))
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


def _checkpoint(config: VllmConfig) -> Iterator[tuple[str, torch.Tensor]]:
    loader = DefaultModelLoader(config.load_config)
    return loader.get_all_weights(config.model_config, torch.nn.Module())


@contextmanager
def _new_checkpoint(output: Path, config: VllmConfig, dtype: str) -> Iterator[Path]:
    """A folder with the side files. It becomes `output` whole, or not at all."""
    with new_folder(output, last="config.json") as folder:
        _copy_side_files(folder, config, dtype)
        yield folder


def _write_recipe(folder: Path, recipe: Recipe) -> None:
    text = recipe.model_dump_json(indent=2, exclude_defaults=True)
    (folder / _RECIPE).write_text(text + "\n")


class Workers:
    """An engine with no requests and no caches, for a `Switcher`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._version = CHECKPOINT_VERSION

    def call(self, method: str, *args: Any) -> list[Any]:
        if method == "collective_rpc":
            return [self._executor.collective_rpc(*args)]
        if method == "set_weight_version":
            [self._version] = args
        return [self._version if method == "get_weight_version" else True]

    def idle(self) -> AbstractContextManager[None]:
        return nullcontext()


def export(config: VllmConfig, recipe: Recipe, output: Path) -> Listing:
    """Load the model, and make the weights of `recipe` in it."""
    with _new_checkpoint(output, config, recipe.dtype) as folder:
        executor = Executor.get_class(config)(config)
        try:
            switcher = Switcher(config, Workers(executor))
            switcher.restore(recipe)
            made = switcher.listing()
            write_weights(folder, _checkpoint(config), switcher.on_ranks, made.coverage)
        finally:
            executor.shutdown()
        _write_recipe(folder, made.recipe)
    return made


def export_served(config: VllmConfig, server: RemoteWeights, output: Path) -> None:
    """Copy what a server holds. The checkpoint gives only the tensors without noise."""
    recipe, coverage = server.listing.recipe, server.listing.coverage
    known = coverage.touched | coverage.skipped | coverage.same_as.keys()
    samples, sizes = {}, {}
    for name, tensor in _checkpoint(config):
        if name in known:  # A model may tell its loader to pass over some.
            samples[name], sizes[name] = sample_digest(tensor), tensor.numel()
    ours = Checkpoint(name=config.model_config.model, fingerprint=fingerprint(samples))
    if cause := recipe.other_checkpoint(ours):
        raise ValueError(cause)
    with _new_checkpoint(output, config, recipe.dtype) as folder:
        write_weights(
            folder,
            _checkpoint(config),
            lambda _, names: server.read(names, sizes),
            coverage,
        )
        _write_recipe(folder, recipe)
