"""Workers that servers under test load with --worker-cls."""

from torch._dynamo.utils import counters

from vllm.compilation.passes.utility.fix_functionalization import (
    FixFunctionalizationPass,
)
from vllm.config import CompilationMode
from vllm.v1.worker.cpu_worker import CPUWorker


class CountingWorker(CPUWorker):
    def num_graphs(self):
        return {"graphs": counters["stats"]["unique_graphs"]}


class PiecewiseWorker(CountingWorker):
    """Compiles with vLLM's own back end, as on a GPU. The CPU platform would not."""

    def load_model(self, **options):
        config = self.compilation_config
        config.mode = CompilationMode.VLLM_COMPILE
        config.splitting_ops = None
        config.set_splitting_ops_for_v1(self.parallel_config.all2all_backend)
        assert config.splitting_ops
        # This pass names ops that only the CUDA build has.
        FixFunctionalizationPass.__call__ = lambda self, graph: None
        super().load_model(**options)
