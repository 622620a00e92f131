"""A worker that captures CUDA graphs on a CPU. It needs TRITON_INTERPRET=1."""

import os
from unittest.mock import patch

from tests.support import tape
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

SIZES = {"prefill": [8, 16], "decode": [2, 4]}


class TapedWorker(CPUWorker):
    """TAPED_PIECES is `compiled`, as MiniMax's graphs are cut, or `breakable`."""

    def init_device(self):
        tape.stand_in_for_cuda_graphs()
        config = self.compilation_config
        config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.prefill_cudagraph_capture_token_sizes = SIZES["prefill"]
        config.decode_cudagraph_capture_request_sizes = SIZES["decode"]
        config.cudagraph_capture_sizes = SIZES["decode"] + SIZES["prefill"]
        config.max_cudagraph_capture_size = max(config.cudagraph_capture_sizes)
        config.use_breakable_cudagraph = os.environ["TAPED_PIECES"] == "breakable"
        if not config.use_breakable_cudagraph:
            # Inductor's kernels are no operators, so a tape would miss them.
            config.mode, config.backend = CompilationMode.VLLM_COMPILE, "eager"
            config.pass_config.fuse_norm_quant = False  # Only the CUDA build has these.
            config.pass_config.fuse_act_quant = False
            config.splitting_ops, config.compile_sizes = None, []
            config.set_splitting_ops_for_v1(self.parallel_config.all2all_backend)
        super().init_device()
        init_workspace_manager(self.device)

    def compile_or_warm_up_model(self):
        for groups in self.model_runner.attn_groups:
            for group in groups:  # Its split form takes 16 times as long to interpret.
                group.get_metadata_builder().seq_threshold_3D = 0
        self.model_runner.capture_model()
        return super().compile_or_warm_up_model()

    def num_captures(self):
        return {
            "tapes": tape.Tape.num_captured,
            "traces": compilation_counter.num_graphs_seen,
        }

    def compare_replays(self):
        """Run each replayed step again without its graph, at the same padded shape."""
        poc, self._compared = self.model_runner.poc, []
        forward = poc.forward

        def twice(model_inputs, batch, shape):
            replayed = forward(model_inputs, batch, shape).clone()
            if stats := poc.graph_stats:
                get_forward_context().cudagraph_runtime_mode = CUDAGraphMode.NONE
                # A graph holds the whole last layer.
                with patch.object(poc._savings, "uses_rows", lambda way: False):
                    eager = forward(model_inputs, batch)
                same = replayed[: batch.num_tokens].equal(eager[: batch.num_tokens])
                self._compared.append((stats.runtime_mode, shape.num_tokens, same))
                poc.graph_stats = stats
            return replayed

        poc.forward = twice

    def stop_comparing(self):
        del self.model_runner.poc.forward
        return {"steps": self._compared}
