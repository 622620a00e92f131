"""A real model, loaded without an engine, that answers a worker's calls."""

from types import SimpleNamespace

from tests.perturb import checkpoints
from vllm.config import set_current_vllm_config
from vllm.config.perturb import PerturbConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.perturb.layers import same_bits, tensors_of
from vllm.perturb.loader import serve_rpc
from vllm.perturb.replies import Coverage, results


def configure(folder, dtype="float32", **flags):
    flags = {"max_model_len": 64, "enforce_eager": True} | flags
    return EngineArgs(folder, dtype=dtype, **flags).create_engine_config()


class Loaded:
    def __init__(self, folder, dtype="float32", flags=None, **settings):
        perturb_config = PerturbConfig(**settings)
        self.folder = folder
        self.config = configure(
            folder, dtype, perturb_config=perturb_config, **flags or {}
        )
        with set_current_vllm_config(self.config):
            self.model = get_model(vllm_config=self.config)
        self._worker = SimpleNamespace(
            vllm_config=self.config,
            get_model=lambda: self.model,
            synchronize_device=lambda: None,
            model_runner=SimpleNamespace(on_target_weights_replaced=lambda: None),
        )

    def call(self, *call):
        return results([serve_rpc(self._worker, *call)])

    @property
    def coverage(self):
        return Coverage.of(self.call("describe"), self.config.perturb_config)

    def assert_holds(self, tensors, folder):
        """That it is the plain loader's model of these checkpoint tensors."""
        rewritten = checkpoints.rewrite(self.folder, folder, tensors)
        config = configure(rewritten, self.config.model_config.dtype)
        with set_current_vllm_config(config):
            assert not differing(
                state(self.model), state(get_model(vllm_config=config))
            )


def state(model):
    return {
        f"{prefix}.{key}": tensor
        for prefix, module in model.named_modules()
        for key, tensor in tensors_of(module).items()
    }


def differing(a, b):
    return {name for name in a.keys() | b if not same_bits(a[name], b[name])}
