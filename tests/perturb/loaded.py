"""A real model, loaded without an engine, that answers a worker's calls."""

import os
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import patch

from tests.perturb import checkpoints
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.config.perturb import PerturbConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.perturb.ranks import Coverage, results
from vllm.perturb.state import Term
from vllm.perturb.switcher import Switcher
from vllm.perturb.weights.layers import same_bits, tensors_of
from vllm.perturb.weights.loader import serve_rpc


def configure(folder, dtype="float32", **flags):
    flags = {"max_model_len": 64, "enforce_eager": True} | flags
    return EngineArgs(folder, dtype=dtype, **flags).create_engine_config()


@contextmanager
def one_rank(folder):
    """The process groups that a model like this one needs."""
    with tempfile.TemporaryDirectory() as scratch:
        store = f"file://{scratch}/store"
        with (
            patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),
            set_current_vllm_config(configure(folder)),
        ):
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


class Engine:
    """As much of one as a `Switcher` needs. It notes what the rank is asked."""

    idle = nullcontext

    def __init__(self, worker):
        self._worker, self.version, self.calls = worker, "default", []

    def call(self, method, *args):
        if method == "collective_rpc":
            self.calls.append(args[2])
            return [[serve_rpc(self._worker, *args[2])]]
        if method == "set_weight_version":
            [self.version] = args
        return [self.version]


class Loaded:
    def __init__(self, folder, dtype="float32", flags=None, **settings):
        perturb_config = PerturbConfig(**{"journal": "off"} | settings)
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
        self.engine = Engine(self._worker)

    @cached_property
    def switcher(self):
        return Switcher(self.config, self.engine)

    def bits(self):
        return {name: tensor.clone() for name, tensor in state(self.model).items()}

    def call(self, *call):
        return results([serve_rpc(self._worker, *call)])

    @property
    def coverage(self):
        return Coverage.of(self.call("describe"), self.config.perturb_config)

    def read(self, names):
        """The served values of these checkpoint tensors."""
        found = {}
        for piece, values in self.call("read", list(names))[0]:
            whole = found.setdefault(piece.name, values.new_empty(piece.shape))
            piece.in_checkpoint(whole).copy_(values)
        return found

    def fold(self, lists, how):
        """Make each list part of the base in turn, by `store_base` or else commits."""
        for steps in lists:
            if how == "store_base":
                self.switcher.switch(lambda _, steps=steps: terms_of(steps))
                self.switcher.store_base()
            else:
                self.switcher.commit(terms_of(steps))

    def assert_holds(self, tensors, folder):
        """That it is the plain loader's model of these checkpoint tensors."""
        rewritten = checkpoints.rewrite(self.folder, folder, tensors)
        config = configure(rewritten, self.config.model_config.dtype)
        with set_current_vllm_config(config):
            assert not differing(
                state(self.model), state(get_model(vllm_config=config))
            )


def terms_of(steps):
    return [
        Term(seed=seed, sigma=abs(sigma), negate=sigma < 0, rank=next(iter(rank), None))
        for seed, sigma, *rank in steps
    ]


def state(model):
    return {
        f"{prefix}.{key}": tensor
        for prefix, module in model.named_modules()
        for key, tensor in tensors_of(module).items()
    }


def differing(a, b):
    return {name for name in a.keys() | b if not same_bits(a[name], b[name])}
