"""Settings for the choices on which every server of a fleet must agree.

They have no flags, since one that differs from its peers' is of no use. A *profile*,
which `VLLM_POC_PROFILE` names, gives them all at once. They come from the environment
because they are also read inside upstream's code, where no configuration is at hand.
"""

from dataclasses import dataclass
from importlib import import_module

from vllm import envs

PROFILES = {"gonka": "vllm.gonka.profile"}
"""Modules with `CONVENTIONS`."""


@dataclass(frozen=True, kw_only=True)
class Conventions:
    # Chat
    checks_answers: bool = True
    """End an answer that breaks its JSON schema as an error."""
    honours_grammar_options: bool = True
    """Apply a request's options for whitespace and for additional properties."""
    resolves_tool_types: bool = True
    """Convert a tool's argument by the type behind `$ref` or `const`."""
    refuses_unread_fields: bool = True
    """Refuse a field whose loss would pass another answer off as the one asked for."""
    blames_own_limits: bool = False
    """Answer 503, and not 4xx, to a request that is only beyond this server's limits,
    because the caller reads a 4xx as a verdict on the request."""
    reports_aborts: bool = True
    """End an answer that the operator aborts with that finish reason, not an error."""
    clamps_penalty: bool = False
    """Serve a repetition penalty beyond the guards' range as the nearest within it."""
    guesses_logprobs_mode: bool = False
    """Guess the mode of a replay that names none, in place of taking chat's default."""
    masks_reasoning_ends: bool = True
    """Let a grammar forbid a token that opens a tool call and so ends the reasoning."""
    allows_humming: bool = True
    """Let upstream prefer its Humming kernels to Marlin's, which round differently."""

    # Proof of Compute
    lax_bodies: bool = False
    """Convert a number that is sent as a string, and only log a stray key."""
    honours_batch_size: bool = True
    """Keep as many nonces in flight as a request asks, not as the engine would."""
    accepts_model_path: bool = False
    """Take the value of --model for a served name."""
    min_decode_steps: int = 1
    """The least `max_tokens` of the decode scheme."""
    refuses_debug: bool = False
    """Refuse `debug` in the decode scheme, whose caller expects values in return."""
    describes_server: bool = False
    """Name the server's GPU and engine in a job's result."""
    round_notice: str | None = None
    """The text that refuses chat during a round, if callers match it exactly."""


_DEFAULT = Conventions()


def conventions() -> Conventions:
    if not (name := envs.VLLM_POC_PROFILE):
        return _DEFAULT
    if name not in PROFILES:
        known = " or ".join(map(repr, PROFILES))
        raise ValueError(f"VLLM_POC_PROFILE must be {known} or unset, not {name!r}")
    return import_module(PROFILES[name]).CONVENTIONS
