"""Workers that servers under test load with --worker-cls."""

from collections import Counter

from torch._dynamo.utils import get_compilation_metrics

from vllm.compilation.passes.utility.fix_functionalization import (
    FixFunctionalizationPass,
)
from vllm.config import CompilationMode
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu_worker import CPUWorker


class Reseeding:
    """For --worker-extension-cls."""

    def seed_as_at_start(self):
        set_random_seed(self.model_config.seed)


class QuickWorker(CPUWorker):
    """PoC's Triton kernels have tests of their own, and are slow to interpret."""

    def load_model(self, **options):
        from vllm.poc.kernels import Kernels, cpp

        Kernels.for_device = lambda device: Kernels(cpp, "C++", fuses=True)
        super().load_model(**options)


class CountingWorker(CPUWorker):
    def num_compilations(self):
        return {"frames": len(get_compilation_metrics())}

    def num_graphs(self):
        # Not upstream's small compiled helpers. Transformers wraps its `forward`.
        files = [
            metrics.co_filename
            for metrics in get_compilation_metrics()
            if metrics.co_name == "forward" or "/transformers/" in metrics.co_filename
        ]
        return Counter("poc" if "vllm/poc/" in file else "chat" for file in files)


class PiecewiseWorker(CountingWorker, QuickWorker):
    """Compiles with vLLM's own back end, as on a GPU. The CPU platform would not."""

    def load_model(self, **options):
        config = self.compilation_config
        config.mode = CompilationMode.VLLM_COMPILE
        config.splitting_ops = None
        config.compile_sizes = []
        config.set_splitting_ops_for_v1(self.parallel_config.all2all_backend)
        assert config.splitting_ops
        # This pass names ops that only the CUDA build has.
        FixFunctionalizationPass.__call__ = lambda self, graph: None
        super().load_model(**options)
        # As for the real model, whose FP8 needs a GPU.
        self.model_runner.poc._savings._fusion._is_quantized = True


class SkewedWorker(CPUWorker):
    """Its replays in one pass see logits that are twice as far apart."""

    def load_model(self, **options):
        from vllm.replay.engine import worker

        score = worker._score
        worker._score = lambda runner, piece, logits: score(runner, piece, 2 * logits)
        super().load_model(**options)
