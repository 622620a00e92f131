"""A PoC step on a worker: make the inputs, run the model, project the last states.

One object serves both model runners. Each step names its nonces, so none is tracked
here, and nothing in a step waits for the device.
"""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from vllm.config.poc import MAX_DECODE_STEPS, MAX_K_DIM, PocConfig
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.poc import chain
from vllm.poc.engine.compiled import compile_for_poc
from vllm.poc.engine.decode import ROWS_SCORED_AT_ONCE, DecodeStep
from vllm.poc.engine.reflections import Reflections, find_layers, reflects_in_prefill
from vllm.poc.engine.refusals import check_model
from vllm.poc.engine.routing import Gates, MissedGateError
from vllm.poc.gpu_random import mix
from vllm.poc.kernels import Kernels
from vllm.poc.projection import project
from vllm.poc.spans import input_spans
from vllm.utils import torch_utils
from vllm.v1.nonce import ChainParams, NonceParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = init_logger(__name__)


class PocWorker:
    def __init__(self, runner: "GPUModelRunner") -> None:
        self._runner = runner
        config = runner.model_config
        self._hidden_size = config.get_hidden_size()
        self._dtype = cast(torch.dtype, config.dtype)
        self._kernels = Kernels.for_device(runner.device)
        check_model(runner.model)
        layers = find_layers(runner.model, config.get_total_num_hidden_layers())
        self._reflections = Reflections(
            layers, self._hidden_size, runner.device, self._dtype, self._kernels
        )
        self._reflects_in_prefill = reflects_in_prefill(runner.model)
        self._nonces: dict[str, NonceParams] | None = None
        self._gates = Gates(layers.values(), runner.device)
        self._stage = get_pp_group().rank_in_group
        self._codebook = chain.load_codebook().to(runner.device)
        self._margins = torch.zeros(
            runner.max_num_reqs,
            min(MAX_DECODE_STEPS, config.max_model_len) + 1,
            dtype=torch.float32,
            device=runner.device,
        )
        self._decode: DecodeStep | None = None
        self._trial: NonceParams | None = None
        self._config = PocConfig.of(runner.vllm_config)
        compiled = self._config.compile and compile_for_poc(
            runner.model, layers.values()
        )
        logger.info(
            "PoC runs on %s with %s kernels and %d %s layers",
            type(runner).__name__,
            self._kernels.name,
            len(layers),
            "compiled" if compiled else "eager",
        )
        logger.info(
            "PoC reflects the layers of %s in %s",
            type(runner.model).__name__,
            "both schemes" if self._reflects_in_prefill else "the decode scheme only",
        )

    @property
    def active(self) -> bool:
        """Whether the current step is PoC's."""
        return bool(self._nonces)

    def survey(self) -> dict[str, Any]:
        """What the API server must know of this rank to serve the decode scheme."""
        return {
            "stage": self._stage,
            "num_gates": len(self._gates),
            "obstacle": self._gates.obstacle,
        }

    def begin_step(self, step: "SchedulerOutput") -> bool:
        self._nonces = step.poc
        if self._trial is not None:
            self._nonces = dict.fromkeys(step.num_scheduled_tokens, self._trial)
        return self.active

    @torch.inference_mode()
    def profile(self) -> None:
        """Run a full step at start-up, to try, compile and measure the model."""
        runner = self._runner
        # Traced at one token, a graph would be fixed to that size.
        num_tokens = min(max(2, self._config.step_tokens), runner.max_num_tokens)
        if not runner.scheduler_config.enable_chunked_prefill:
            num_tokens = runner.max_num_tokens
        k_dim = min(MAX_K_DIM, self._hidden_size)
        nonce = NonceParams("", num_tokens, [0], 0, 0, [0] * (k_dim - 1))
        hidden, last = self._try(nonce, num_tokens)
        if hidden is not None and last is not None:
            self._project(last, [nonce] * len(last))
            if self._hidden_size >= chain.SPHERE_DIM:
                rows = hidden[:ROWS_SCORED_AT_ONCE].clone()
                chain.scores(rows, self._upload([0] * len(rows)), self._codebook)
        if self._gates:
            routes = [bytes(4 * len(self._gates))] * (self._stage + 1)
            nonce = NonceParams("", 1, [0], 0, 0, [], ChainParams(1, routes))
            # A model may shard its rows, or have a path of its own for a few of them.
            for size in (num_tokens, 1):
                try:
                    self._try(nonce, size)
                except MissedGateError as error:
                    self._gates.obstacle = str(error)

    def _try(self, nonce: NonceParams, num_tokens: int) -> tuple[Any, Any]:
        self._trial = nonce
        try:
            return self._runner._dummy_run(num_tokens, skip_attn=True, is_profile=True)
        finally:
            self._trial = self._nonces = self._decode = None

    def forward(self, model_inputs: dict[str, Any], batch: "InputBatch") -> Any:
        nonces = self._nonces_of(batch)
        decode = DecodeStep(nonces, batch, self._upload) if nonces[0].chain else None
        self._decode = decode
        model = self._runner.model
        inputs = dict(model_inputs, input_ids=None)
        if requires_raw_input_tokens(model):
            inputs["input_ids"] = self._token_ids(nonces, batch)
        if self._runner.is_first_pp_rank:
            inputs["inputs_embeds"] = self._embeddings(nonces, batch)
        routes = decode.route_hashes(self._stage) if decode and self._gates else None
        reflects = decode is not None or self._reflects_in_prefill
        with (
            self._reflections.applied(nonces[0].block_hash if reflects else None),
            self._gates.applied(routes),
        ):
            return model(**inputs)

    def sample(
        self, hidden_states: torch.Tensor, batch: "InputBatch"
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """Stand in for the LM head and the sampler.

        A nonce "samples" its point, or token 0. Its vector or margins travel as that
        token's logprobs, which the engine copies to the API server without a wait.
        """
        if self._decode is not None:
            tokens, values = self._decode.sample(
                hidden_states, self._codebook, self._margins
            )
        else:
            last = hidden_states[batch.logits_indices]
            values = self._project(last, self._nonces_of(batch))
            tokens = torch.zeros(len(last), dtype=torch.int64, device=last.device)
        tokens = tokens.unsqueeze(-1)
        num_computed = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        num_sampled = self._upload(num_computed >= batch.prefill_len_np, torch.int32)
        zeros = torch.zeros_like(num_sampled)
        logprobs = None if values is None else LogprobsTensors(tokens, values, zeros)
        output = SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=logprobs,
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=zeros,
        )
        return output, num_sampled, zeros

    def _nonces_of(self, batch: "InputBatch") -> list[NonceParams]:
        assert self._nonces
        if self._trial is not None:  # A dummy batch makes up its own request ids.
            return [self._trial] * batch.num_reqs
        return [self._nonces[req_id] for req_id in batch.req_ids]

    def _upload(self, data: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        # Looked up at each call: upstream's CPU worker replaces this function.
        return torch_utils.async_tensor_h2d(data, self._runner.device, dtype)

    def _embeddings(
        self, nonces: list[NonceParams], batch: "InputBatch"
    ) -> torch.Tensor:
        width = self._hidden_size
        spans = []
        for nonce, position, count, row in zip(
            nonces,
            batch.num_computed_tokens_np.tolist(),
            batch.num_scheduled_tokens.tolist(),
            batch.query_start_loc_np.tolist(),
            strict=False,  # The start rows are padded.
        ):
            if position < nonce.seq_len:
                begin, end = position * width, (position + count) * width
                size = nonce.seq_len * width
                spans += input_spans(nonce.input_seeds, size, begin, end, row * width)
        embeddings = torch.empty(
            (batch.num_tokens_after_padding, width),
            dtype=self._dtype,
            device=self._runner.device,
        )
        self._kernels.fill_normal(embeddings, spans)
        if self._decode is not None:
            self._decode.fill_inputs(embeddings, self._kernels)
        if batch.num_tokens < len(embeddings):
            embeddings[batch.num_tokens :] = 0
        return embeddings

    def _token_ids(
        self, nonces: list[NonceParams], batch: "InputBatch"
    ) -> torch.Tensor:
        """Seeded ids, for models whose layers read the tokens as well."""
        seeds = np.repeat([n.token_seed for n in nonces], batch.num_scheduled_tokens)
        hashes = mix(batch.positions[: batch.num_tokens].long(), self._upload(seeds))
        ids = torch.zeros_like(batch.input_ids)
        ids[: batch.num_tokens] = hashes % self._runner.vocab_size
        if self._decode is not None:
            self._decode.fill_token_ids(ids, self._runner.vocab_size)
        return ids

    def _project(self, last: torch.Tensor, nonces: list[NonceParams]) -> torch.Tensor:
        seeds = self._upload([[n.pick_seed, *n.rotation_seeds] for n in nonces])
        return project(last, seeds[:, 0], seeds[:, 1:])
