"""A worker that captures members' CUDA graphs on a CPU, over Triton's experts."""

import torch

from tests.perturb import triton_experts
from tests.support import tape
from tests.support.taped_worker import TapedWorker
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.perturb.kernels.signs import SignKernels


class MembersWorker(TapedWorker):
    def init_device(self):
        triton_experts.install()
        # As on a GPU, where the compiler takes the experts as one operator.
        MoERunner._select_forward = lambda _: torch.ops.vllm.moe_forward
        super().init_device()

    def forbid_eager_members(self):
        """A replay runs no Python, so it does not notice."""

        def outside(*_):
            raise tape.CaptureError("a step of members ran without its graph")

        SignKernels.add_members = outside
