"""A PoC step on a worker: make the inputs, run the model, turn its states into results.

The same class serves the GPU and the CPU model runner. Nothing in a step waits for the
device.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config.poc import MAX_DECODE_STEPS, MAX_K_DIM, PocConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.poc import chain
from vllm.poc.engine.compiled import compile_for_poc
from vllm.poc.engine.graphs import PocGraphs
from vllm.poc.engine.reflections import Reflections, find_layers, reflects_in_prefill
from vllm.poc.engine.refusals import check_model
from vllm.poc.engine.routing import Gates, MissedGateError
from vllm.poc.engine.slots import Slots
from vllm.poc.engine.step import Inputs, Step
from vllm.poc.kernels import Kernels
from vllm.utils import torch_utils
from vllm.v1.nonce import ChainParams, NonceParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.cudagraph_utils import make_cudagraph_stats
from vllm.v1.worker.gpu.sample.output import SamplerOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = init_logger(__name__)

# Some models keep a second forward pass for small batches in this attribute. It does
# not call the layers that PoC hooks, so it is switched off during a PoC step.
_SHORTCUT = "specialized_decode"


class PocWorker:
    def __init__(self, runner: "GPUModelRunner") -> None:
        self._runner = runner
        config, model = runner.model_config, runner.model
        self._hidden_size = config.get_hidden_size()
        self._dtype = cast(torch.dtype, config.dtype)
        self._kernels = Kernels.for_device(runner.device)
        check_model(model)
        layers = find_layers(model, config.get_total_num_hidden_layers())
        self._reflections = Reflections(
            layers, self._hidden_size, runner.device, self._dtype, self._kernels
        )
        self._reflects_in_prefill = reflects_in_prefill(model)
        self._gates = Gates(layers.values(), runner.device)
        self._shortcuts = [m for m in model.modules() if _SHORTCUT in vars(m)]
        self._reads_token_ids = requires_raw_input_tokens(model)
        self._stage = get_pp_group().rank_in_group
        self._config = PocConfig.of(runner.vllm_config)
        self._compiled = self._config.compile and compile_for_poc(
            model, layers.values()
        )
        # The key is chat's graph manager, so ours are freed when the runner frees that.
        self._graphs: WeakKeyDictionary[Any, PocGraphs] = WeakKeyDictionary()
        self._arrivals: dict[str, NonceParams] | None = None
        self._trial: NonceParams | None = None
        self._step: Step
        self.graph_stats: CUDAGraphStat | None = None
        """Statistics of the CUDA graph that ran the last step, if one did."""
        logger.info(
            "PoC runs on %s with %s kernels and %d %s layers",
            type(runner).__name__,
            self._kernels.name,
            len(layers),
            "compiled" if self._compiled else "eager",
        )
        logger.info(
            "PoC reflects the layers of %s in %s",
            type(model).__name__,
            "both schemes" if self._reflects_in_prefill else "the decode scheme only",
        )

    # These are made at first use, because a deep sleep discards the memory that was
    # allocated while the model loaded.
    @cached_property
    def _slots(self) -> Slots:
        runner = self._runner
        num_steps = min(MAX_DECODE_STEPS, runner.model_config.max_model_len) + 1
        return Slots(
            runner.max_num_reqs, num_steps, len(self._gates), self._stage, self._upload
        )

    @cached_property
    def _codebook(self) -> torch.Tensor:
        return chain.load_codebook().to(self._runner.device)

    @property
    def active(self) -> bool:
        """Whether the current step is PoC's."""
        return self._arrivals is not None

    def survey(self) -> dict[str, Any]:
        """What the API server must know of this rank to serve the decode scheme."""
        return {
            "stage": self._stage,
            "num_gates": len(self._gates),
            "obstacle": self._gates.obstacle,
        }

    def begin_step(self, step: "SchedulerOutput") -> bool:
        self._arrivals = step.poc if self._trial is None else {}
        return self.active

    @torch.inference_mode()
    def profile(self) -> None:
        """Run full steps at start-up to test the model, compile it and size memory."""
        runner = self._runner
        # A graph that was traced with a single token would be fixed to that size.
        num_tokens = min(max(2, self._config.step_tokens), runner.max_num_tokens)
        if not runner.scheduler_config.enable_chunked_prefill:
            num_tokens = runner.max_num_tokens
        k_dim = min(MAX_K_DIM, self._hidden_size)
        self._try(NonceParams("", num_tokens, [0], 0, 0, [0] * (k_dim - 1)), num_tokens)
        if self._hidden_size < chain.SPHERE_DIM:
            return
        routes = [bytes(4 * len(self._gates))] * (self._stage + 1)
        nonce = NonceParams("", 1, [0], 0, 0, [], ChainParams(1, routes))
        # A gate can be missed at one size only: a model may shard a large batch's
        # tokens, or have a separate path for a small one.
        for size in (num_tokens, 1) if self._gates else (1,):
            try:
                self._try(nonce, size)
            except MissedGateError as error:
                self._gates.obstacle = str(error)

    def _try(self, nonce: NonceParams, num_tokens: int) -> None:
        self._trial = nonce
        try:
            hidden, _ = self._runner._dummy_run(
                num_tokens, skip_attn=True, is_profile=True
            )
            if hidden is not None:
                self._head(hidden)
        finally:
            self._trial = self._arrivals = None

    def capture(self) -> None:
        """Capture a graph beside each one that the runner has just captured."""
        self._reflections.load(None)
        self._graphs[self._runner.cudagraph_manager] = PocGraphs(
            self._runner, self._call, self._make_inputs, self._compiled
        )

    def forward(
        self,
        model_inputs: dict[str, Any],
        batch: "InputBatch",
        shape: "BatchExecutionDescriptor | None" = None,
    ) -> Any:
        step = self._step = self._plan(batch)
        decodes = step.leader.chain is not None
        reflects = decodes or self._reflects_in_prefill
        self._reflections.load(step.leader.block_hash if reflects else None)
        runner, size = self._runner, batch.num_tokens_after_padding

        if shape is not None and runner.cudagraph_manager is not None:
            graphs = self._graphs.get(runner.cudagraph_manager)
            if graphs is not None and shape in graphs:
                step.feed(graphs.inputs.first(size), runner.vocab_size)
                self.graph_stats = make_cudagraph_stats(shape, batch.num_tokens)
                return graphs.replay(shape, model_inputs)

        # Without a CUDA graph, hooks that would change nothing can be left out.
        self.graph_stats = None
        inputs = self._make_inputs(size)
        step.feed(inputs, runner.vocab_size)
        inputs = inputs if decodes else inputs._replace(routes=None)
        return self._call(
            runner.model, model_inputs, inputs, reflects or self._compiled
        )

    def _plan(self, batch: "InputBatch") -> Step:
        arrivals = self._arrivals
        if self._trial is not None:  # A dummy batch makes up its own request ids.
            arrivals = dict.fromkeys(batch.req_ids, self._trial)
        if arrivals:
            slots = dict(zip(batch.req_ids, batch.idx_mapping_np.tolist(), strict=True))
            self._slots.admit({slots[name]: nonce for name, nonce in arrivals.items()})
        return Step(self._slots, batch, self._kernels)

    def _make_inputs(self, num_tokens: int) -> Inputs:
        def make(wanted: bool, dtype: torch.dtype, *shape: int) -> torch.Tensor | None:
            if not wanted:
                return None
            return torch.empty(num_tokens, *shape, dtype=dtype, device=device)

        device, gates = self._runner.device, self._gates
        return Inputs(
            make(self._runner.is_first_pp_rank, self._dtype, self._hidden_size),
            make(self._reads_token_ids, torch.int32),
            make(bool(gates) and not gates.obstacle, torch.int64, len(gates)),
        )

    def _call(
        self,
        model: Callable[..., Any],
        model_inputs: dict[str, Any],
        inputs: Inputs,
        reflects: bool = True,
    ) -> Any:
        get_forward_context().skip_compiled = True  # Chat's graph has no reflections.
        ours = {"input_ids": inputs.token_ids, "inputs_embeds": inputs.embeddings}
        with ExitStack() as stack:
            for module in self._shortcuts:
                stack.callback(setattr, module, _SHORTCUT, getattr(module, _SHORTCUT))
                setattr(module, _SHORTCUT, None)
            if reflects:
                stack.enter_context(self._reflections.applied(self._reflections.loaded))
            stack.enter_context(self._gates.applied(inputs.routes))
            return model(**model_inputs | ours)

    def sample(
        self, hidden_states: torch.Tensor, batch: "InputBatch"
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """Stand in for the LM head and the sampler.

        A nonce "samples" its point, or token 0 in the prefill scheme. Its vector or
        margins travel as that token's logprobs, which the engine copies to the API
        server without a wait.
        """
        tokens, values = self._head(hidden_states)
        tokens = tokens.unsqueeze(-1)
        zeros = torch.zeros(batch.num_reqs, dtype=torch.int32, device=tokens.device)
        num_computed = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        done = num_computed >= batch.prefill_len_np
        if done.all():
            num_sampled = torch.ones_like(zeros)
        else:
            num_sampled = self._upload(done.astype(np.int32))
        logprobs = None if values is None else LogprobsTensors(tokens, values, zeros)
        output = SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=logprobs,
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=zeros,
        )
        return output, num_sampled, zeros

    def _head(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self._step.leader.chain:
            return self._step.points(hidden, self._codebook)
        vectors = self._step.vectors(hidden)
        return vectors.new_zeros(len(vectors), dtype=torch.int64), vectors

    def _upload(self, data: np.ndarray) -> torch.Tensor:
        # This is looked up at each call because upstream's CPU worker replaces it.
        return torch_utils.async_tensor_h2d(data, self._runner.device)
