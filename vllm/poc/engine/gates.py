"""Find a model's MoE gates, and give them seeded logits in the decode scheme.

A gate here is the router that picks a token's experts.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.utils import sequence_parallel_chunk_impl
from vllm.poc.engine.reflections import ran_all
from vllm.poc.engine.rows import Rows
from vllm.poc.kernels import Kernels
from vllm.utils import torch_utils

_CONTEXT_KEY = "poc_routing"
_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"


class MissedGateError(RuntimeError):
    pass


def _takes_logits(runner: MoERunner) -> bool:
    """False where Transformers' own block picks the experts from the hidden state."""
    function = getattr(runner.router, "custom_routing_function", None)
    module = getattr(getattr(function, "func", function), "__module__", "")
    return not module.startswith(_TRANSFORMERS_BACKEND)


@dataclass
class _Step:
    gates: "Gates"
    kernels: Kernels
    hashes: torch.Tensor
    """`[tokens, gates]`. A hash modulo the number of experts is the first expert."""
    called: list[int] = field(default_factory=list)


def _seeded(logits: torch.Tensor, gate: int | None = None) -> torch.Tensor:
    step: _Step | None = get_forward_context().additional_kwargs.get(_CONTEXT_KEY)
    if step is None:
        return logits
    if gate is None:
        gate = len(step.called) % len(step.gates)
    seeded = step.gates.logits(gate, step.hashes[:, gate], logits, step.kernels)
    # `Gates.applied` raises later, as here it would leave the shared experts half-run.
    if seeded is None:
        return logits
    step.called.append(gate)
    return seeded


def _op(logits: torch.Tensor) -> torch.Tensor:
    return _seeded(logits).clone(memory_format=torch.contiguous_format)


# The compiler cannot see into a custom op, so one compiled graph serves both schemes
# and every gate.
torch_utils.direct_register_custom_op(
    "poc_route_next", _op, fake_impl=lambda logits: logits.new_empty(logits.shape)
)


def _route(gate: int, logits: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.vllm.poc_route_next(logits)
    return _seeded(logits, gate)


@contextmanager
def only(rows: Rows) -> Iterator[None]:
    """Within this, a gate is called on just these rows of the step."""
    steps = get_forward_context().additional_kwargs
    if (whole := steps[_CONTEXT_KEY]) is not None:
        steps[_CONTEXT_KEY] = replace(whole, hashes=whole.hashes[rows.indices])
    try:
        yield
    finally:
        steps[_CONTEXT_KEY] = whole


class Gates:
    """This rank's gates in order, without those that route by token id."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._runners: list[MoERunner] = []
        self.obstacle = ""
        """Why some of this rank's experts cannot be given seeded routing, or ""."""
        for layer in layers:
            for name, module in layer.named_modules():
                if isinstance(module, MoERunner):
                    if not _takes_logits(module):
                        self.obstacle = f"{name} is routed outside vLLM's MoE layer"
                    elif not module.moe_config.has_hash_routing:
                        self._runners.append(module)
                elif name.rpartition(".")[2] == "experts" and not any(
                    isinstance(inner, MoERunner) for inner in module.modules()
                ):
                    self.obstacle = f"the gate of {type(module).__name__} is not found"

    def __len__(self) -> int:
        return len(self._runners)

    def __contains__(self, experts: object) -> bool:
        return experts in self._runners

    def sizes(self) -> list[tuple[int, int]]:
        """For each gate, its number of experts and how many of them it picks."""
        configs = (runner.moe_config for runner in self._runners)
        return [(each.num_logical_experts, each.experts_per_token) for each in configs]

    def logits(
        self, gate: int, hashes: torch.Tensor, own: torch.Tensor, kernels: Kernels
    ) -> torch.Tensor | None:
        """The seeded logits, or None unless `own` has a row for each token."""
        runner = self._runners[gate]
        if runner.moe_config.is_sequence_parallel:
            hashes = sequence_parallel_chunk_impl(hashes.unsqueeze(-1)).squeeze(-1)
        if len(hashes) != len(own):
            return None
        # A shared expert's gate may be fused in as extra columns, which are kept.
        fused: Any = runner.gate if runner._fse_fuse_gate else None
        width = own.shape[-1] if fused is None else len(fused.weight)
        top_k = runner.moe_config.experts_per_token
        return kernels.route(own, hashes, width, top_k)

    @contextmanager
    def applied(self, hashes: torch.Tensor | None, kernels: Kernels) -> Iterator[None]:
        """Hook the gates for one PoC step. Without `hashes` they keep their logits."""
        step = None if hashes is None else _Step(self, kernels, hashes)
        get_forward_context().additional_kwargs[_CONTEXT_KEY] = step
        for gate, runner in enumerate(self._runners):
            vars(runner)["poc_route"] = partial(_route, gate)
        try:
            yield
        finally:
            for runner in self._runners:
                del vars(runner)["poc_route"]
        if step is not None and (
            len(set(step.called)) < len(step.called)
            or not ran_all(len(step.called), len(self))
        ):
            raise MissedGateError(
                "the model does not call each gate once, on every token"
            )
