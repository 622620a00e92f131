"""A PoC step on a worker: make the inputs, run the model, project the last states.

One object serves both model runners. It keeps nothing per request, because each step
names its nonces, and nothing in a step waits for the device.
"""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from vllm.config.poc import MAX_K_DIM, PocConfig
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.poc.engine.compiled import compile_for_poc
from vllm.poc.engine.reflections import Reflections, find_layers
from vllm.poc.gpu_random import mix
from vllm.poc.kernels import Kernels
from vllm.poc.projection import project
from vllm.poc.spans import input_spans
from vllm.utils import torch_utils
from vllm.v1.nonce import NonceParams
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
        layers = find_layers(runner.model, config.get_total_num_hidden_layers())
        self._reflections = Reflections(
            layers, self._hidden_size, runner.device, self._dtype, self._kernels
        )
        self._nonces: dict[str, NonceParams] | None = None
        self._profiling = False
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

    @property
    def active(self) -> bool:
        """Whether the current step is PoC's."""
        return bool(self._nonces)

    def begin_step(self, step: "SchedulerOutput") -> bool:
        self._nonces = step.poc
        if self._profiling:
            k_dim = min(MAX_K_DIM, self._hidden_size)
            dummy = NonceParams(
                "", self._runner.max_num_tokens, [0], 0, 0, [0] * (k_dim - 1)
            )
            self._nonces = dict.fromkeys(step.num_scheduled_tokens, dummy)
        return self.active

    def profile(self) -> None:
        """Run a full step at start-up, to try, compile and measure the model."""
        runner = self._runner
        # Traced at one token, a graph would be fixed to that size.
        num_tokens = min(max(2, self._config.step_tokens), runner.max_num_tokens)
        if not runner.scheduler_config.enable_chunked_prefill:
            num_tokens = runner.max_num_tokens
        self._profiling = True
        try:
            _, last = runner._dummy_run(num_tokens, skip_attn=True, is_profile=True)
            if last is not None:
                assert self._nonces
                self._project(last, [next(iter(self._nonces.values()))] * len(last))
        finally:
            self._profiling = False
            self._nonces = None

    def forward(self, model_inputs: dict[str, Any], batch: "InputBatch") -> Any:
        nonces = self._nonces_of(batch)
        model = self._runner.model
        inputs = dict(model_inputs, input_ids=None)
        if requires_raw_input_tokens(model):
            inputs["input_ids"] = self._token_ids(nonces, batch)
        if self._runner.is_first_pp_rank:
            inputs["inputs_embeds"] = self._embeddings(nonces, batch)
        with self._reflections.applied(nonces[0].block_hash):
            return model(**inputs)

    def sample(
        self, hidden_states: torch.Tensor, batch: "InputBatch"
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]:
        """Stand in for the LM head and the sampler.

        A finished nonce "samples" token 0, and its vector travels as that token's
        logprobs, which the engine already copies to the API server without a wait.
        """
        vectors = self._project(
            hidden_states[batch.logits_indices], self._nonces_of(batch)
        )
        num_computed = batch.num_computed_tokens_np + batch.num_scheduled_tokens
        num_sampled = self._upload(num_computed >= batch.prefill_len_np, torch.int32)
        zeros = torch.zeros_like(num_sampled)
        tokens = torch.zeros(
            batch.num_reqs, 1, dtype=torch.int64, device=vectors.device
        )
        output = SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=LogprobsTensors(tokens, vectors, zeros),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=zeros,
        )
        return output, num_sampled, zeros

    def _nonces_of(self, batch: "InputBatch") -> list[NonceParams]:
        assert self._nonces
        if self._profiling:  # A dummy batch makes up its own request ids.
            return [next(iter(self._nonces.values()))] * batch.num_reqs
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
            begin, end = position * width, (position + count) * width
            size = nonce.seq_len * width
            spans += input_spans(nonce.input_seeds, size, begin, end, row * width)
        embeddings = torch.empty(
            (batch.num_tokens_after_padding, width),
            dtype=self._dtype,
            device=self._runner.device,
        )
        self._kernels.fill_normal(embeddings, spans)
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
        return ids

    def _project(self, last: torch.Tensor, nonces: list[NonceParams]) -> torch.Tensor:
        seeds = self._upload([[n.pick_seed, *n.rotation_seeds] for n in nonces])
        return project(last, seeds[:, 0], seeds[:, 1:])
