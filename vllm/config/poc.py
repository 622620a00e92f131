"""Proof of Compute's settings and their flags.

A flag overrides its `POC_*` variable, which overrides `args.poc_defaults`, which a
profile may set. This module is outside `vllm.poc` because that package loads only when
PoC is enabled.
"""

import argparse
import ipaddress
import re
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import Field, field_validator

from vllm import envs
from vllm.config.flags import Flags
from vllm.config.utils import config
from vllm.gonka.models import WINDOW_SECONDS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_SEQ_LEN = 65_536
MAX_K_DIM = 64
MAX_DECODE_STEPS = 4096

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]

# These variables keep the names that the network's hosts already use. Any other
# setting's variable is `POC_` and its name in capitals.
_NETWORK_VARIABLES = {
    "batch_size": "POC_BATCH_SIZE_DEFAULT",
    "result_ttl": "POC_GENERATE_RESULT_TTL_SEC",
    "callback_interval": "POC_CALLBACK_INTERVAL_SEC",
}

_WITH_PORT = re.compile(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})")
# A last label of digits alone would be a mistyped address.
_HOST_NAME = re.compile(r"([\w-]+\.)*(?!\d+\.?$)[\w-]+\.?", re.ASCII)


class AllowedHost(NamedTuple):
    """An entry of `callback_allowed_hosts`."""

    host: str | ipaddress.IPv4Network | ipaddress.IPv6Network
    port: int | None

    @classmethod
    def parse(cls, entry: str) -> Self:
        host, port = entry.removeprefix("[").removesuffix("]"), None
        if match := _WITH_PORT.fullmatch(entry):
            host, port = match[1] or match[2], int(match[3])
            if not 0 < port < 2**16:
                raise ValueError(f"the port of {entry!r} is not from 1 to 65535")
        if _HOST_NAME.fullmatch(host):
            return cls(host.lower().rstrip("."), port)
        try:
            return cls(ipaddress.ip_network(host, strict=False), port)
        except ValueError:
            raise ValueError(
                f"{entry!r} is not a host name, an address or a CIDR range, with or "
                "without :PORT"
            ) from None


@config
class PocConfig:
    """Proof of Compute: mining and validating under /api/v1/pow."""

    priority: Literal["chat", "poc"] = "chat"
    """With "chat", PoC runs when chat has nothing to run. With "poc", a round owns the
    engine: chat in flight is aborted and new chat gets 503 until the round ends."""
    share: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of engine time that PoC is guaranteed while chat is busy. Unset, it is
    0.5 with priority "poc" and while a validation or a waited-for job runs, and
    otherwise 0."""
    step_tokens: Annotated[int, Field(ge=0)] = 0
    """The most tokens in a PoC step, which bounds how long new chat waits. With 0 it
    is 512 on a CPU and --max-num-batched-tokens on a GPU, which the profile raises to
    32768 or 16384 if it is not given and memory allows."""
    compile: bool = True
    """Compile PoC steps whenever chat's are compiled."""
    path: Literal["fast", "eager", "plain"] = "fast"
    """The fastest path that PoC may take. "eager" has no compiled code and no CUDA
    graph, and "plain" also runs plain torch in place of PoC's kernels."""
    batch_size: Annotated[int, Field(ge=0)] = 32
    """Nonces in flight per data-parallel rank when a request gives no batch_size. With
    0 the engine chooses, as it always does under the profile."""
    seq_len: Annotated[int, Field(ge=1, le=MAX_SEQ_LEN)] | None = None
    """Answer 409 to a request with any other seq_len."""
    k_dim: Annotated[int, Field(ge=1, le=MAX_K_DIM)] | None = None
    """Answer 409 to a request with any other k_dim."""
    decode_validation: Literal["one-pass", "stepwise"] = "one-pass"
    """How the decode scheme is validated: in one prefill, with doubtful nonces run
    again step by step, or only step by step. One pass is used only if the self-check
    finds that it takes under a third of the threshold."""
    decode_recheck: Annotated[float, Field(ge=0, le=100)] = 0.5
    """A nonce validated in one pass is run again step by step if its largest margin is
    within this fraction of the threshold, above or below.
    """
    max_queued_nonces: Count = 100_000
    """The most nonces in unfinished jobs; past it /generate answers 429."""
    result_ttl: Seconds = 300.0
    """Seconds for which a job's result can be polled."""
    max_result_bytes: Annotated[int, Field(ge=4096)] = 256 << 20
    """The most bytes of stored results; past it the least recently used are dropped."""
    window: Seconds = float(WINDOW_SECONDS)
    """Seconds for which a round's nonces are paid, until rounds have shown otherwise.
    The decode scheme's last nonces are planned to end within them."""
    callback_interval: Seconds = 0.1
    """The least seconds between a round's callbacks."""
    callback_timeout: Seconds = 10.0
    """Seconds that one attempt at a callback may take."""
    callback_max_retries: Annotated[int, Field(ge=0)] = 10
    """Retries of a job's callback. A round's are retried until it stops."""
    callback_max_concurrent: Count = 10
    """The most callbacks in flight to one receiver."""
    callback_queue_size: Count = 10_000
    """The most undelivered job callbacks; past it the oldest is dropped."""
    callback_max_artifacts: Count = 1_000_000
    """The most undelivered artifacts of a round, and of all jobs together; past it the
    oldest are dropped."""
    callback_allowed_hosts: list[str] | None = None
    """Host names, addresses or CIDR ranges that callbacks may go to, each at any port
    or with :PORT. Unset, any host that is not link-local may receive them."""

    @field_validator("callback_allowed_hosts", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        """An environment variable gives the whole list as one string."""
        if not isinstance(value, str | list):
            return value
        text = value if isinstance(value, str) else " ".join(value)
        if not (entries := text.replace(",", " ").split()):
            raise ValueError("it names no host, so every round would be refused")
        for entry in entries:
            AllowedHost.parse(entry)
        return entries

    @staticmethod
    def of(vllm_config: "VllmConfig") -> "PocConfig":
        assert vllm_config.poc_config is not None, "PoC is not enabled"
        return vllm_config.poc_config

    def tokens_on(self, path: str) -> int:
        """The most tokens in a step of that path.

        Uncompiled code needs more memory for each token, and a smaller step also avoids
        a kernel that is wrong only at the largest sizes.
        """
        if path == "fast":
            return self.step_tokens
        return min(self.step_tokens, max(self.step_tokens // 4, 1024))

    def guaranteed_share(self, is_urgent: bool) -> float:
        if self.share is not None:
            return self.share
        return 0.5 if self.priority == "poc" or is_urgent else 0.0


_VARIABLES = {
    field.name: _NETWORK_VARIABLES.get(field.name, f"POC_{field.name.upper()}")
    for field in fields(PocConfig)
}
_FLAGS = Flags(PocConfig, "poc", _VARIABLES)


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    from vllm.engine.arg_utils import get_kwargs

    group = parser.add_argument_group("PocConfig", PocConfig.__doc__)
    group.add_argument(
        "--enable-poc",
        action=argparse.BooleanOptionalAction,
        help="Serve Proof of Compute. VLLM_ENABLE_POC=1 does the same, and "
        "VLLM_POC_PROFILE=gonka also sets what the network's node manager assumes.",
    )
    for name, kwargs in get_kwargs(PocConfig).items():
        if kwargs["default"] is not None:
            kwargs["help"] += f" Unset, it is {kwargs['default']}."
        kwargs["help"] += f" Variable: {_VARIABLES[name]}."
        # An absent flag stays out of `args`, so that its variable can apply.
        kwargs["default"] = argparse.SUPPRESS
        group.add_argument(_FLAGS.flag(name), **kwargs)
    parser.set_defaults(poc_defaults={})


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Set `args.poc_config`, and adjust the server's other arguments to it."""
    flags = _FLAGS.given(args)
    enabled = args.enable_poc
    if enabled is None:
        enabled = envs.VLLM_ENABLE_POC
        if flags and not enabled:
            raise ValueError(f"{_FLAGS.flag(next(iter(flags)))} needs --enable-poc")
    if not enabled:
        return
    args.poc_config = _FLAGS.build(flags, args.poc_defaults | _FLAGS.from_variables())
