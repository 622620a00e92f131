"""A PoC step on a worker: make the inputs, run the model, turn its states into results.

The same class serves the GPU and the CPU model runner. A step takes the path that its
nonces name, and only on the plain path does it ever wait for the device.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.config import CUDAGraphMode
from vllm.config.poc import MAX_DECODE_STEPS, MAX_K_DIM, PocConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.poc import chain
from vllm.poc.engine import compiled
from vllm.poc.engine.beacon import Beacon
from vllm.poc.engine.gates import Gates, MissedGateError
from vllm.poc.engine.graphs import PocGraphs, only_decodes
from vllm.poc.engine.kernel_check import KernelCheck, Sizes
from vllm.poc.engine.reflections import (
    Reflections,
    Vectors,
    find_layers,
    reflects_in_prefill,
)
from vllm.poc.engine.refusals import check_model
from vllm.poc.engine.rows import Rows
from vllm.poc.engine.savings import Savings
from vllm.poc.engine.slots import Slots
from vllm.poc.engine.step import Inputs, Step
from vllm.poc.kernels import TWINS, Kernels
from vllm.utils import torch_utils
from vllm.v1.nonce import ChainParams, NonceParams, Path, Way
from vllm.v1.results import StepResults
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
            layers, self._hidden_size, runner.device, self._dtype
        )
        self._reflects_in_prefill = reflects_in_prefill(model)
        self._gates = Gates(layers.values())
        self._savings = Savings(
            model, layers, self._gates, self._kernels, runner.vllm_config
        )
        self._shortcuts = [m for m in model.modules() if _SHORTCUT in vars(m)]
        self._reads_token_ids = requires_raw_input_tokens(model)
        self._stage = get_pp_group().rank_in_group
        self._config = PocConfig.of(runner.vllm_config)
        self._fastest = Path(self._config.path)
        self._compiled = (
            self._config.compile
            and self._fastest is Path.FAST
            and compiled.compile_for_poc(model, layers.values())
        )
        # The key is chat's graph manager, so ours are freed when the runner frees that.
        self._graphs: WeakKeyDictionary[Any, PocGraphs] = WeakKeyDictionary()
        self._arrivals: dict[str, NonceParams] | None = None
        self._trial: NonceParams | None = None
        self._step: Step
        self._way = Way()
        self._looks_like_decoding = False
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
        logger.info("PoC saves work on this rank by %s", self._savings)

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

    @cached_property
    def _beacon(self) -> Beacon:
        parallel = self._runner.vllm_config.parallel_config
        has_far_replicas = (
            parallel.data_parallel_size_local < parallel.data_parallel_size
            or parallel.data_parallel_backend == "ray"
        )
        return Beacon(parallel.nnodes > 1 or parallel.use_ray or has_far_replicas)

    @property
    def active(self) -> bool:
        """Whether the current step is PoC's."""
        return self._arrivals is not None

    @property
    def is_eager(self) -> bool:
        """Whether the current step must have no CUDA graph, and no padding for one."""
        return self.active and (
            self._way.path is not Path.FAST or self._looks_like_decoding
        )

    def survey(self) -> dict[str, Any]:
        """What the API server must know of this rank."""
        graphs = self._current_graphs()
        return {
            "stage": self._stage,
            "beacon": self._beacon.address,
            "num_gates": len(self._gates),
            "obstacle": self._gates.obstacle,
            "graphs": {} if graphs is None else graphs.largest(),
        }

    @torch.inference_mode()
    def wrong_kernels(self) -> list[str]:
        """The kernels that disagree with their twins on this rank."""
        runner = self._runner
        sizes = Sizes(
            self._config.step_tokens,
            self._hidden_size,
            self._dtype,
            getattr(runner.model_config.hf_text_config, "hc_mult", None) or 1,
            runner.vocab_size,
            self._gates.sizes(),
            self._savings.fused_kernel,
        )
        return KernelCheck(self._kernels, sizes, self._slots).wrong_kernels()

    def begin_step(self, step: "SchedulerOutput") -> bool:
        self._arrivals = step.poc if self._trial is None else {}
        if self._arrivals is not None:
            nonce = self._trial or self._any_nonce(step)
            self._way = nonce.way
            # The runner would pick a graph that serves only the decode scheme.
            self._looks_like_decoding = nonce.chain is None and (
                step.total_num_scheduled_tokens == len(step.num_scheduled_tokens)
            )
        return self.active

    def _any_nonce(self, step: "SchedulerOutput") -> NonceParams:
        if step.poc:
            return next(iter(step.poc.values()))
        name = next(iter(step.num_scheduled_tokens))
        return self._slots.nonces[self._runner.req_states.req_id_to_index[name]]

    @torch.inference_mode()
    def profile(self) -> None:
        """Run full steps at start-up to test the model, compile it and size memory."""
        runner, way = self._runner, Way(self._fastest)
        rotation = [0] * (min(MAX_K_DIM, self._hidden_size) - 1)
        # Any step may come to be a plain one, so a GPU must have the memory for it.
        spare = [] if runner.device.type == "cpu" else [Path.PLAIN]
        for path in dict.fromkeys([*spare, self._fastest]):
            # A graph that was traced with a single token would be fixed to that size.
            size = min(max(2, self._config.tokens_on(path)), runner.max_num_tokens)
            if not runner.scheduler_config.enable_chunked_prefill:
                size = runner.max_num_tokens
            self._try(NonceParams("", size, [0], 0, 0, rotation, way=Way(path)), size)
        if self._hidden_size < chain.SPHERE_DIM:
            return
        routes = [bytes(4 * len(self._gates))] * (self._stage + 1)
        nonce = NonceParams("", 1, [0], 0, 0, [], ChainParams(1, routes), way)
        # A gate can be missed at one size only: a model may shard a large batch's
        # tokens, or have a separate path for a small one.
        for num_tokens in (size, 1) if self._gates else (1,):
            try:
                self._try(nonce, num_tokens)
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
        if self._fastest is not Path.FAST:
            return
        vectors = self._reflections.load(None)
        self._graphs[self._runner.cudagraph_manager] = PocGraphs(
            self._runner,
            partial(self._call, vectors=vectors, way=Way(), rows=None),
            self._make_inputs,
            self._compiled,
            self._savings.has_own_kernels,
        )

    def _current_graphs(self) -> PocGraphs | None:
        # The CPU runner has no manager.
        manager = getattr(self._runner, "cudagraph_manager", None)
        return None if manager is None else self._graphs.get(manager)

    def forward(
        self,
        model_inputs: dict[str, Any],
        batch: "InputBatch",
        shape: "BatchExecutionDescriptor | None" = None,
    ) -> Any:
        step = self._step = self._begin(batch)
        runner, size, way = self._runner, batch.num_tokens_after_padding, self._way
        decodes, is_fast = step.leader.chain is not None, way.path is Path.FAST
        reflects = (decodes or self._reflects_in_prefill) and not way.is_blank
        # The other paths must not depend on the tensors that the graphs read.
        make = self._reflections.load if is_fast else self._reflections.vectors
        vectors = make(step.leader.block_hash if reflects else None)

        if only_decodes(shape) and not decodes:
            raise RuntimeError("the prefill scheme was given the decode scheme's graph")
        # Attention's metadata for a padded full graph is valid only in that graph.
        is_full = shape is not None and shape.cg_mode == CUDAGraphMode.FULL
        skips = way.skips_graphs and not (is_full and size > batch.num_tokens)
        graphs = self._current_graphs() if is_fast else None
        has_graph = graphs is not None and shape is not None and shape in graphs
        if graphs and shape and has_graph and not skips:
            step.feed(graphs.inputs.first(size), runner.vocab_size)
            self.graph_stats = make_cudagraph_stats(shape, batch.num_tokens)
            return graphs.replay(shape, model_inputs)

        self.graph_stats = None
        get_forward_context().cudagraph_runtime_mode = CUDAGraphMode.NONE
        inputs = self._make_inputs(size)
        step.feed(inputs, runner.vocab_size)
        # Hooks that would change nothing are left out, unless this stands for a graph.
        if not (decodes or has_graph):
            inputs = inputs._replace(routes=None)
        hooked = reflects or has_graph or (is_fast and self._compiled)
        is_seeded, rows = only_decodes(shape), None
        # A trial must find the memory for a validation, which may read every row.
        if not (has_graph or (decodes and self._trial)):
            is_seeded = decodes
            if self._savings.uses_rows(way):
                rows = step.few_rows(self._savings.token_axis)
        given = runner.model, model_inputs, inputs, is_seeded
        return self._call(*given, vectors if hooked else None, way, rows)

    def _kernels_of(self, way: Way) -> Kernels:
        return TWINS if way.path is Path.PLAIN else self._kernels

    def _begin(self, batch: "InputBatch") -> Step:
        arrivals = self._arrivals
        if self._trial is not None:  # A dummy batch makes up its own request ids.
            arrivals = dict.fromkeys(batch.req_ids, self._trial)
        if arrivals:
            slots = dict(zip(batch.req_ids, batch.idx_mapping_np.tolist(), strict=True))
            self._slots.admit({slots[name]: nonce for name, nonce in arrivals.items()})
        return Step(self._slots, batch, self._kernels_of(self._way))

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
        is_seeded: bool,
        vectors: Vectors | None,
        way: Way,
        rows: Rows | None,
    ) -> Any:
        get_forward_context().skip_compiled = True  # Chat's graph has no reflections.
        if way.path is Path.FAST:
            compiled.use_in_this_step()
        kernels = self._kernels_of(way)
        ours = {"input_ids": inputs.token_ids, "inputs_embeds": inputs.embeddings}
        with ExitStack() as stack:
            for module in self._shortcuts:
                stack.callback(setattr, module, _SHORTCUT, getattr(module, _SHORTCUT))
                setattr(module, _SHORTCUT, None)
            routes, is_fused = inputs.routes, False
            if way.path is not Path.PLAIN:
                savings = self._savings.applied(
                    routes, is_seeded, vectors is not None, rows
                )
                routes, is_fused = stack.enter_context(savings)
            if vectors is not None:
                hooks = self._reflections.applied(vectors, kernels, rows, is_fused)
                stack.enter_context(hooks)
            stack.enter_context(self._gates.applied(routes, kernels))
            return model(**model_inputs | ours)

    def sample(
        self, hidden_states: torch.Tensor, batch: "InputBatch"
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """Stand in for the LM head and the sampler.

        A nonce "samples" its point, or token 0 in the prefill scheme.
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
        output = SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=None,
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=zeros,
            results=None if values is None else StepResults(nonces=values),
        )
        return output, num_sampled, zeros

    def _head(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self._step.leader.chain:
            points, margins = self._step.points(hidden, self._codebook)
            # The ranks' states can differ by a rounding, and with them a point that
            # nearly ties. All go on from the first rank's, which is the one reported.
            # The bits travel as floats, which every kind of communicator takes.
            gathered = get_tp_group().all_gather(points.view(torch.float32), 0)
            return gathered.view(points.dtype)[: len(points)], margins
        vectors = self._step.vectors(hidden)
        return vectors.new_zeros(len(vectors), dtype=torch.int64), vectors

    def _upload(self, data: np.ndarray) -> torch.Tensor:
        # This is looked up at each call because upstream's CPU worker replaces it.
        return torch_utils.async_tensor_h2d(data, self._runner.device)
