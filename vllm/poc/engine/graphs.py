"""PoC's CUDA graphs: one beside each of chat's, of the same shape.

The runner picks a step's shape as it would for chat, so data-parallel ranks pad alike
whichever kind of step each one runs. A graph reads PoC's inputs and reflections at
fixed addresses, so it serves every block hash, key and nonce. A graph of one token for
each nonce serves the decode scheme alone, and any other serves both schemes.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vllm.config import CUDAGraphMode
from vllm.poc.engine.reflections import mark_as_replay
from vllm.poc.engine.step import Inputs
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CreateForwardFn,
    CudaGraphManager,
    ModelCudaGraphManager,
    has_compiled_submodule,
)
from vllm.v1.worker.gpu.lora_utils import create_lora_capture_hook

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Call = Callable[[Callable[..., Any], dict[str, Any], Inputs, bool], Any]
"""Calls a model as a PoC step does, given the runner's arguments, PoC's inputs, and
whether only the decode scheme will run this way."""


def only_decodes(shape: BatchExecutionDescriptor | None) -> bool:
    return (
        shape is not None
        and shape.cg_mode == CUDAGraphMode.FULL
        and shape.uniform_token_count == 1
    )


class _Captured(nn.Module):
    """Stands in for the model in upstream's capture, and calls it as PoC does."""

    shape: BatchExecutionDescriptor

    def __init__(self, model: nn.Module, call: Call, inputs: Inputs) -> None:
        super().__init__()
        self.model, self._call, self._inputs = model, call, inputs

    def forward(self, through: Callable[..., Any] | None = None, **given: Any) -> Any:
        model = self.model if through is None else through
        inputs = self._inputs.first(given["positions"].shape[-1])
        return self._call(model, given, inputs, only_decodes(self.shape))


class _AfterChat(CudaGraphManager):
    """Captures shapes that chat has just run and captured."""

    _model: _Captured
    _has_chats_kernels: bool

    def capture(
        self,
        create_forward_fn: CreateForwardFn,
        progress_bar_desc: str = "",
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        def create(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            self._model.shape = shape
            return create_forward_fn(shape)

        self._warm: set[Hashable] = set()
        # Graphs reuse the free memory of a pool only if they share its stream.
        super().capture(create, progress_bar_desc, self.capture_stream)

    def _warmup_for_capture(self, forward_fn: Callable[[CUDAGraphMode], None]) -> None:
        """Skip the warm-up runs that chat has made unnecessary.

        Chat has already run the model's kernels at every shape. Only PoC's compiled
        code is new. It autotunes when first run, so it needs one warm-up for each range
        of sizes.
        """
        config, shape = self.compilation_config, self._model.shape
        size = shape.num_tokens
        ranges = tuple(size in each for each in config.get_compile_ranges())
        code = shape.cg_mode, ranges, size in (config.compile_sizes or ()) and size
        if code not in self._warm or not self._has_chats_kernels:
            self._warm.add(code)
            super()._warmup_for_capture(forward_fn)


# With the bases in this order, the `super().capture` in `ModelCudaGraphManager` calls
# `_AfterChat.capture`.
class PocGraphs(ModelCudaGraphManager, _AfterChat):  # type: ignore[misc]
    def __init__(
        self,
        runner: "GPUModelRunner",
        call: Call,
        make_inputs: Callable[[int], Inputs],
        compiled: bool,
        has_own_kernels: bool,
    ) -> None:
        """Capture PoC's graphs. Chat's must have been captured already.

        `has_own_kernels` says that a compiled step still runs some code that chat's
        does not, and that may compile for a new shape.
        """
        chat = runner.cudagraph_manager
        assert chat is not None
        super().__init__(
            chat.vllm_config,
            chat.device,
            chat.cudagraph_mode,
            chat.decode_max_reqs,
            chat.lora_capture_cases,
            chat.varlen_decode,
        )
        self._share_with(chat)
        differs = has_own_kernels if compiled else has_compiled_submodule(runner.model)
        self._has_chats_kernels = not differs
        # Piecewise graphs need a compiled model or upstream's breakable graphs.
        if not (compiled or self.use_breakable_cg):
            self.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        self._capture_descs = {
            # Nonces use neither speculative decoding nor adapters.
            mode: [
                desc
                for desc in descs
                if desc.uniform_token_count in (None, 1) and not desc.num_active_loras
            ]
            for mode, descs in self._capture_descs.items()
            if mode == CUDAGraphMode.FULL or self.cudagraph_mode.has_mode(mode)
        }
        self._shapes = {d for descs in self._capture_descs.values() for d in descs}
        self.inputs = make_inputs(max((d.num_tokens for d in self._shapes), default=0))
        for tensor in self.inputs:
            if tensor is not None:
                tensor.zero_()  # The runs before capture must find valid token ids.
        self._model = _Captured(runner.model, call, self.inputs)
        if self.use_breakable_cg:
            self.init_breakable_cg_runner(runner.model)
        self.capture(
            self._model,
            runner.model_state,
            runner.input_buffers,
            runner.intermediate_tensors,
            runner.block_tables,
            runner.attn_groups,
            runner.kv_cache_config,
            use_aux_hidden_state_outputs=runner.use_aux_hidden_state_outputs,
            lora_capture_hook=create_lora_capture_hook(runner.lora_config, runner),
            progress_bar_desc="Capturing PoC's CUDA graphs",
        )
        if chat._capture_mem_samples is not None:
            # Upstream is measuring graph memory to size the KV cache. It captures a few
            # full graphs and scales their memory by the length of this list, so PoC's
            # shapes are added to it. `chat` is discarded afterwards.
            full = CUDAGraphMode.FULL
            chat._capture_descs.get(full, []).extend(self._capture_descs.get(full, []))

    def _share_with(self, chat: ModelCudaGraphManager) -> None:
        """No two graphs run at once, so ours need no memory beside chat's."""
        self.pool, self.capture_stream = chat.pool, chat.capture_stream
        self.hidden_states = chat.hidden_states
        self.aux_hidden_states = chat.aux_hidden_states
        self.intermediate_tensors = chat.intermediate_tensors
        # Upstream sets these while it measures the graphs' memory on a few of them.
        self._max_full_descs_to_capture = chat._max_full_descs_to_capture
        self._capture_mem_samples = chat._capture_mem_samples

    def __contains__(self, shape: BatchExecutionDescriptor) -> bool:
        return shape in self._shapes

    def largest(self) -> dict[str, int]:
        """The tokens in the largest graph of each kind, "FULL" or "PIECEWISE"."""
        shapes = sorted(self._shapes, key=lambda shape: shape.num_tokens)
        return {shape.cg_mode.name: shape.num_tokens for shape in shapes}

    def run_pw_graph(self, model: nn.Module, model_inputs: dict[str, Any]) -> Any:
        # PoC's hooks are set for a graph's replay too, because some operators run in
        # Python between its pieces.
        return model(self.breakable_cg_runner, **model_inputs)

    def replay(
        self, shape: BatchExecutionDescriptor, model_inputs: dict[str, Any]
    ) -> Any:
        """Replay the CUDA graph for `shape`, on what `self.inputs` holds."""
        if shape.cg_mode == CUDAGraphMode.FULL:
            return self.run_fullgraph(shape)
        mark_as_replay()
        self._model.shape = shape
        return self.run_pw_graph(self._model, model_inputs)
