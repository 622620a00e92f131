"""Decide everything about a replay, once, before it runs.

A replay keeps the executor's sampling settings and stop conditions, so an honest answer
comes back as it was, and one that runs past a stop comes back shorter.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.fork.conventions import conventions
from vllm.replay.service import claim, stepping
from vllm.replay.service.audit import Audit, is_asked, refusal
from vllm.replay.service.request import DEFAULT_MODE, ReplayRequest
from vllm.sampling_params import SamplingParams
from vllm.v1.replay import ChatPlan, Mode, ReplayPlan


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What the server would give to the executor's request."""

    config: VllmConfig
    default_params: dict[str, Any]
    eos_token_id: int | None
    num_prompt_tokens: int
    max_tokens: int
    """The least of the request's limit, the server's, and the context's room."""
    num_perturbations: int
    """The count of `Access` when the request came."""


@dataclass(frozen=True, kw_only=True)
class Replay:
    params: SamplingParams
    mode: Mode
    in_one_pass: bool
    may_step: bool
    """Whether to run again step by step, if one pass would break the support rule."""
    num_claimed: int
    """The executor's tokens within the request's limit."""
    audit: Audit | None
    num_perturbations: int

    @property
    def plan(self) -> ChatPlan:
        """The part that the engine needs."""
        seed = self.audit.seed if self.audit else None
        return ChatPlan(self.mode, ReplayPlan(self.in_one_pass, seed))


def _trace(claimed: np.ndarray, limit: int | None, setting: Setting) -> list[int]:
    """The claim and an EOS, as far as they would run. The server's own cap on answers
    plays no part, as the executor need not have had it."""
    context = setting.config.model_config.max_model_len
    room, kept = context - setting.num_prompt_tokens, claimed[:limit]
    # A cut replay would read as a vote on the executor, so refuse instead.
    if room < max(len(kept), 1):
        raise claim.CannotRunHere(
            f"{setting.num_prompt_tokens} prompt tokens and at least "
            f"{max(len(kept), 1)} enforced tokens exceed the context of {context}"
        )
    trace, eos = kept.tolist(), setting.eos_token_id
    if eos is not None and trace[-1:] != [eos]:
        trace.append(eos)
    if not trace:
        raise claim.CannotRunHere("There is no token to enforce")
    return trace[:limit][:room]


def _params(request: ReplayRequest, trace: list[int], setting: Setting) -> Any:
    changes = {
        # Nothing is sampled, so it could only get the replay refused.
        "seed": None,
        # This still masks the stop tokens at every step that runs.
        "min_tokens": min(request.min_tokens, len(trace)),
        # It brings the prompt's logprobs, which would keep an audit from one pass.
        "echo": request.echo and not is_asked(request.audit),
    }
    params = ChatCompletionRequest.to_sampling_params(
        request.model_copy(update=changes), len(trace), setting.default_params
    )
    params.trace_decode_token_ids = trace
    return params


def _obstacle(
    request: ReplayRequest, params: SamplingParams, config: VllmConfig
) -> str | None:
    if request.replay_mode not in (None, "one-pass", "stepwise"):
        raise VLLMValidationError(
            "replay_mode must be 'one-pass' or 'stepwise'.", parameter="replay_mode"
        )
    # An audit needs one pass, so it goes before the server's flag.
    default = "one-pass" if is_asked(request.audit) else config.features.replay_mode
    if (request.replay_mode or default) == "stepwise":
        return 'replay_mode "stepwise"'
    return stepping.obstacle(config, params)


async def _mode(request: ReplayRequest) -> Mode:
    """The network's replays name no mode, so its validators guess it."""
    if request.logprobs_mode is None and conventions().guesses_logprobs_mode:
        return await claim.guess_mode(request.enforced_tokens)
    return request.logprobs_mode or DEFAULT_MODE


async def plan(request: ReplayRequest, claimed: np.ndarray, setting: Setting) -> Replay:
    """`request` has been rendered, which may have given it a grammar."""
    params = _params(request, _trace(claimed, request.limit, setting), setting)
    obstacle, audit = _obstacle(request, params, setting.config), None
    if is_asked(request.audit):
        if request.enforced_tokens is None or request.enforced_str:
            # Text may tokenise differently from how it was sampled.
            raise refusal("the answer must come as enforced_tokens")
        if obstacle is not None:
            raise refusal(f"an audit takes one pass, which {obstacle} prevents")
        model = setting.config.model_config
        room = model.max_model_len - setting.num_prompt_tokens
        audit = Audit.asked_by(
            request.audit,
            model.architecture,
            request.seed,
            params.temperature,
            num_claimed=len(claimed),
            is_at_limit=len(claimed) in (request.limit, setting.max_tokens, room),
        )
    return Replay(
        params=params,
        mode=await _mode(request),  # Last, as it reads all of the claim again.
        in_one_pass=obstacle is None,
        may_step=obstacle is None and audit is None and request.replay_mode is None,
        num_claimed=len(claimed[: request.limit]),
        audit=audit,
        num_perturbations=setting.num_perturbations,
    )
