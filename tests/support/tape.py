"""CUDA graphs on a CPU, with real numbers.

A CUDA graph is a tape of kernels on fixed addresses. `Tape` records the operators and
Triton launches that run, and replays them on the same tensors with no Python between
them. So whatever a step read from Python, or from a tensor that has since been
replaced, is stale in a replay, just as it is on a GPU.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

# Each reads the device from the host, or copies host data to it.
FORBIDDEN = ("aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh")
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class CaptureError(RuntimeError):
    pass


def _run_again(op, args, kwargs, outputs):
    for old, new in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
        if isinstance(old, torch.Tensor) and old is not new:
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    """One for all tapes: a breakable graph changes tape in the midst of an operator."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.name() in FORBIDDEN:
            raise CaptureError(f"a CUDA graph cannot capture {op.name()}")
        with self:
            if op.namespace == "vllm":  # Python, which a replay on a GPU would not run.
                return op.redispatch(_CPU, *args, **kwargs)
            # Such as `reshape`, which is a view or a copy as its argument decides.
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        result = op(*args, **kwargs)
        if not (op.is_view or "empty" in op.name()):
            outputs = tree_leaves(result)
            self.kernels.append(partial(_run_again, op, args, kwargs, outputs))
        return result


class Tape:
    """It has the methods of `torch.cuda.CUDAGraph` that vLLM calls."""

    num_captured = 0
    capturing = None
    _recorder = _Recorder()

    def capture_begin(self, pool=None):
        Tape.num_captured += 1
        self.kernels = self._recorder.kernels = []
        recorded = as_kernel(GridExecutor.__call__)
        self._recording = ExitStack()
        self._recording.enter_context(patch.object(Tape, "capturing", self))
        self._recording.enter_context(patch.object(GridExecutor, "__call__", recorded))
        self._recording.enter_context(self._recorder)

    def capture_end(self):
        self._recording.close()

    @torch.inference_mode()
    def replay(self):
        for kernel in self.kernels:
            kernel()


def as_kernel(function):
    """A tape takes it as one kernel, which may read its tensors as it likes."""

    def launch(*args, **kwargs):
        if Tape.capturing:
            Tape.capturing.kernels.append(partial(function, *args, **kwargs))
        with _disable_current_modes():
            function(*args, **kwargs)

    return launch


@contextmanager
def capturing(tape, pool=None, stream=None):
    tape.capture_begin()
    try:
        yield tape
    finally:
        tape.capture_end()


def stand_in_for_cuda_graphs():
    """Let upstream's graph managers run on this CPU worker, unchanged."""
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu import cudagraph_utils

    torch.cuda.CUDAGraph, torch.cuda.graph = Tape, capturing
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.ops._C.weak_ref_tensor = lambda tensor: tensor
    cudagraph_utils.graph_capture = lambda *_: nullcontext(SimpleNamespace(stream=None))
    platform = type(current_platform)
    platform.graph_pool_handle = staticmethod(lambda: (0, 1))
    platform.get_static_graph_wrapper_cls = staticmethod(
        lambda: "vllm.compilation.cuda_graph.CUDAGraphWrapper"
    )
    # The CPU's attention makes new metadata for each step, which no graph could follow.
    platform.get_attn_backend_cls = staticmethod(
        lambda *_, **__: "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    )
