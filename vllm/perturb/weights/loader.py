"""The worker's side: a loader that keeps the base, and the calls that it serves."""

from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.load import LoadConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.model_executor.model_loader.weight_tying import maybe_retie_word_embeddings
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed
from vllm.perturb.errors import Refusal
from vllm.perturb.kernels import Kernel
from vllm.perturb.weights.placement import Placement, Room
from vllm.perturb.weights.rank import RankWeights
from vllm.perturb.weights.recorder import Recorder
from vllm.perturb.weights.survey import LoadedLayer, cannot_refresh, survey
from vllm.perturb.weights.weight import Weight
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update

logger = init_logger(__name__)


def obstacles(config: VllmConfig) -> list[str]:
    parallel, offload = config.parallel_config, config.offload_config
    found = {
        # Only upstream's own loader shows each tensor under its checkpoint name.
        f"--load-format {config.load_config.load_format}": (
            get_model_loader_cls(config.load_config) is not DefaultModelLoader
        ),
        # These move weights, or take their memory away.
        "weight offloading": offload.uva.cpu_offload_gb
        or offload.prefetch.offload_group_size,
        "sleep mode": config.model_config.enable_sleep_mode,
        "expert load balancing": parallel.enable_eplb,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        # One API server could neither reach every rank nor hold back every request.
        "external or hybrid load balancing": parallel.data_parallel_external_lb
        or parallel.data_parallel_hybrid_lb,
    }
    return [name for name, present in found.items() if present]


class PerturbLoader(DefaultModelLoader):
    """It is the plain loader for draft models and for reloads."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self.weights: RankWeights | None = None
        self.low_rank_layers: list[tuple[nn.Module, dict[str, Weight]]] = []
        self._loading: tuple[VllmConfig, Recorder] | None = None
        self._layers: list[LoadedLayer] = []
        self._computed: list[str] = []

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        weights = super().get_all_weights(model_config, model)
        yield from self._loading[1].watch(weights) if self._loading else weights

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if self._loading is None:
            return super().load_weights(model, model_config)
        config, recorder = self._loading
        assert config.perturb_config is not None
        with recorder:
            super().load_weights(model, model_config)
        maybe_retie_word_embeddings(model, model_config)
        self._layers, self._computed = survey(model, recorder, config.perturb_config)
        size, device = sum(layer.num_bytes for layer in self._layers), _device(model)
        room = Room.measure(config, device)
        placement = Placement.choose(config.perturb_config.base, size, room, device)
        for layer in self._layers:
            layer.save(placement)
        logger.info(
            "The base weights take %.2f GiB on %s", size / 2**30, placement.device
        )

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        if model_config.runner_type == "draft":
            return super().load_model(vllm_config, model_config, prefix)
        try:
            if found := obstacles(vllm_config):
                raise Refusal(f"it does not work with {', '.join(found)}")
            return self._load_and_keep(vllm_config, model_config, prefix)
        except Refusal as refusal:
            raise ValueError(f"Cannot enable perturbation: {refusal}") from None
        finally:
            self._loading, self._layers = None, []

    def _load_and_keep(
        self, config: VllmConfig, model_config: ModelConfig, prefix: str
    ) -> nn.Module:
        assert config.perturb_config is not None
        is_tied = model_config.word_embeddings_untied_by_checkpoint or getattr(
            model_config.hf_config, "tie_word_embeddings", False
        )
        recorder = Recorder(model_config.get_vocab_size() if is_tied else None)
        self._loading = config, recorder
        model = super().load_model(config, model_config, prefix)
        device = _device(model)
        assert isinstance(model_config.dtype, torch.dtype)
        with torch.no_grad(), set_default_torch_dtype(model_config.dtype):
            self.weights = RankWeights(
                [layer.finish(recorder.scales, device) for layer in self._layers],
                Kernel.for_device(device, config.perturb_config.noise),
                device,
                recorder.names,
                recorder.same_as,
                self._computed,
                recorder.samples,
                partial(self.get_all_weights, model_config, model),
                partial(Placement.for_float32, config, device)
                if config.perturb_config.commits == "float32"
                else None,
                config.parallel_config.local_world_size,
            )
            self.low_rank_layers = [
                (layer.module, weights)
                for layer in self._layers
                if (weights := layer.low_rank_weights)
            ]
            if name := self.weights.stale_layer():
                raise cannot_refresh(name)
            self.weights.note_served()
        return model


def _device(model: nn.Module) -> torch.device:
    devices = {param.device for param in model.parameters() if not param.is_meta}
    return max(devices, key=lambda device: device.type != "cpu")


def _refresh_derived(worker: Any) -> None:
    """As upstream does after it copies new weights into place."""
    with weights_already_processed():
        finalize_model_weights(worker.get_model())
    worker.model_runner.on_target_weights_replaced()


def _room_for(worker: Any, method: str) -> AbstractContextManager[None]:
    """Packing a layer takes memory that an extensible KV cache has not left free."""
    # As in upstream's updates: a runner has no such field until it has a KV cache.
    kv_cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    is_in_switch = method in ("write", "commit", "store", "adopt")
    if kv_cache is None or not (is_in_switch or method in ("check_adopt", "send")):
        return nullcontext()
    return kv_cache_lent_for_weight_update(
        kv_cache,
        worker.get_model(),
        # A switch has drained the requests, and clears the caches before any other
        # runs. After the other calls, the cached blocks may still be used.
        reclaimable=is_in_switch or worker._kv_cache_reclaimable,
        fail_if_short=False,
    )


def serve_rpc(worker: Any, method: str, *args: Any) -> dict[str, Any]:
    """It never raises, which would leave the other ranks' replies unread."""
    loader = get_bound_model_loader(worker.get_model())
    if not isinstance(loader, PerturbLoader) or loader.weights is None:
        return {
            "error": "a rank has no base weights: every node needs --enable-perturb"
        }
    config = worker.vllm_config
    try:
        with (
            torch.no_grad(),
            set_current_vllm_config(config),
            set_default_torch_dtype(config.model_config.dtype),
        ):
            worker.synchronize_device()
            with _room_for(worker, method):
                result = getattr(loader.weights, method)(*args)
                if method == "write":
                    _refresh_derived(worker)
                    loader.weights.note_served()
                worker.synchronize_device()
    except Refusal as refusal:
        return {"refusal": str(refusal)}
    except Exception as error:
        logger.exception("Perturbation failed in %s", method)
        return {"error": f"{type(error).__name__}: {error}"}
    return {"result": result}
