"""The CPU worker, with the kernels replaced before it builds the model."""

import importlib

import torch
from triton.runtime.autotuner import Autotuner

from tests.support.cuda_models import twins
from tests.support.workers import QuickWorker
from vllm.v1.worker.cpu.utils import CPUKVBlockZeroer
from vllm.v1.worker.gpu import model_runner


class Worker(QuickWorker):
    def load_model(self, **options):
        torch.cuda.is_current_stream_capturing = lambda: False
        # The interpreter cannot time a kernel, so the first configuration wins.
        Autotuner._bench = lambda *args, **kwargs: [0.0] * 3
        model_runner.KVBlockZeroer = CPUKVBlockZeroer
        name = self.model_config.hf_config.model_type
        importlib.import_module(f"tests.support.cuda_models.{name}").install()
        # The interpreter has no arithmetic in 16 bits.
        twins.Twinned.use_twins = self.model_config.dtype != torch.float32
        super().load_model(**options)

    def use_twins(self):
        """From now on. Returns how often each Triton kernel has run instead."""
        twins.Twinned.use_twins = True
        return {each.name: each.num_interpreted for each in twins.Twinned.every}
