"""What `--enable-replay` tells the engine about a chat request.

This module is outside `vllm.replay` because upstream's request types refer to it, and
that package loads only with the flag. The plan is a field of the engine request and not
of the sampling parameters, so no client can set it. It gets there on the rendered
prompt, as a cache salt does.
"""

from typing import Any, Literal

import msgspec

Mode = Literal["raw_logprobs", "processed_logprobs"]

_KEY = "chat_plan"


class ReplayPlan(msgspec.Struct, array_like=True, frozen=True):
    """The tokens are upstream's `trace_decode_token_ids`.

    Unlike a plain trace, a replay keeps its grammar, `min_tokens` and stop conditions.
    """

    in_one_pass: bool = False
    audit_seed: int | None = None
    """The seed of the noise against which each token's gap is measured."""


class ChatPlan(msgspec.Struct, array_like=True, frozen=True):
    logprobs_mode: Mode | None = None
    """None stands for the server's --logprobs-mode."""
    replay: ReplayPlan | None = None

    def on(self, prompt: Any) -> Any:
        return prompt | {_KEY: self}


NO_PLAN = ChatPlan()


def plan_of(prompt: Any) -> ChatPlan:
    return prompt.get(_KEY, NO_PLAN) if isinstance(prompt, dict) else NO_PLAN
