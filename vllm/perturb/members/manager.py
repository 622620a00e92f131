"""Tell the layers which member each token of a step belongs to."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.perturb.errors import Refusal
from vllm.perturb.kernels.signs import token_row
from vllm.perturb.members import experts, hooks, names
from vllm.perturb.weights.loader import PerturbLoader
from vllm.perturb.weights.weight import Weight
from vllm.utils.torch_utils import async_tensor_h2d

_NO_TOKENS = np.zeros((0, 2), np.int64)


class MemberManager:
    """A model runner's `members`. Such a runner has no LoRA manager."""

    def __init__(self, model: nn.Module, config: VllmConfig) -> None:
        loader = get_bound_model_loader(model)
        assert isinstance(loader, PerturbLoader)
        assert loader.weights is not None
        assert config.perturb_config is not None
        self._rank = config.perturb_config.rank
        # Graphs read this very tensor, so it is only ever written in place.
        self._tokens = torch.zeros(
            (config.scheduler_config.max_num_batched_tokens, 2),
            dtype=torch.int64,
            device=loader.weights.device,
        )
        self._num_filled = 0
        self._rows: dict[LoRARequest, tuple[int, int]] = {}
        # Replicas share their experts, which then meet other replicas' members.
        self._is_always_active = (
            config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
        )
        self._names: list[str] = []
        self._experts: list[tuple[nn.Module, dict[str, hooks.Site]]] = []
        count = sum(len(weights) for _, weights in loader.low_rank_layers)
        self._flags = np.zeros((count, len(hooks.FLAGS)), np.int8)
        try:
            if config.model_config.is_moe:
                _check_parallelism(config)
            for module, weights in loader.low_rank_layers:
                sites = {key: self._site(weight) for key, weight in weights.items()}
                if isinstance(module, LinearBase):
                    hooks.hook_linear(module, sites["weight"], self._tokens)
                else:
                    self._experts.append((module, sites))
            self._hook_experts()
        except Refusal as refusal:
            raise ValueError(f"Cannot serve members: {refusal}") from None
        # A replay is a vote, and must round as the host that it judges did.
        is_chosen = getattr(config.model_config.hf_config, "head_dtype", None)
        if not is_chosen and not config.features.enable_replay:
            hooks.widen_logits(model)
        loader.weights.check_members = self.check_coverage
        loader.weights.rehook_members = self._hook_experts
        self._show(_NO_TOKENS, is_active=False)

    def _site(self, weight: Weight) -> hooks.Site:
        flags = torch.from_numpy(self._flags[len(self._names)])
        site = hooks.Site.of(weight, flags, self._rank)
        self._names.append(site.name)
        return site

    def _hook_experts(self) -> None:
        for module, sites in self._experts:
            experts.hook(module, sites, self._tokens)

    def check_coverage(self) -> None:
        """Once warmed up: a commit must not move a weight that members did not."""
        has_run = self._flags[:, hooks.HAS_RUN]
        if has_run.any() and not has_run.all():
            name = self._names[has_run.argmin()]
            raise hooks.cannot_take(name, "the model reads it without its layer")

    def begin_step(self, requests: Iterable[LoRARequest], ids: Sequence[int]) -> None:
        """`ids` has each token's adapter id, and 0 for the base."""
        self._rows = {r: self._rows.get(r) or self._row(r) for r in requests}
        if not self._rows:
            return self._show(_NO_TOKENS, is_active=False)
        members = sorted((r.lora_int_id, *row) for r, row in self._rows.items())
        known = np.array([(0, 0, 0), *members], np.int64)
        self._show(known[known[:, 0].searchsorted(ids), 1:], is_active=True)

    def begin_dummy_step(self, has_members: bool) -> None:
        """A warm-up or capture for members runs their kernels, which add nothing."""
        self._show(_NO_TOKENS, is_active=has_members)

    def _show(self, rows: np.ndarray, is_active: bool) -> None:
        self._flags[:, hooks.IS_ACTIVE] = is_active or self._is_always_active
        # A graph also runs padding, which must not keep an earlier step's members.
        table = np.zeros((max(len(rows), self._num_filled), 2), np.int64)
        table[: len(rows)] = rows
        if len(table):
            async_tensor_h2d(table, out=self._tokens[: len(table)])
        self._num_filled = len(rows)

    def _row(self, request: LoRARequest) -> tuple[int, int]:
        term = names.parse(request.lora_path)
        return token_row(term.seed, term.signed_sigma, self._rank)


def _check_parallelism(config: VllmConfig) -> None:
    if config.parallel_config.use_sequence_parallel_moe:
        raise Refusal(
            "with tensor, data and expert parallelism together, a layer sees only some "
            "of a step's tokens; leave one of the three out"
        )
