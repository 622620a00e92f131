"""Seeded weight perturbation: its settings and their flags.

This stands outside `vllm.perturb`, which loads only when perturbation is enabled.
"""

import argparse
from dataclasses import field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field

from vllm.config.flags import Flags
from vllm.config.lora import LoRAConfig
from vllm.config.utils import config

if TYPE_CHECKING:
    from vllm.config import ModelConfig

MAX_MEMBERS = 65_536
MAX_RANK = 64

_VARIABLES = {"scales": "PERTURB_SCALES", "visual": "PERTURB_VISUAL"}


@config
class PerturbConfig:
    """Seeded weight perturbation."""

    noise: Literal["counter", "randopt"] = "counter"
    """With "counter", a seed is the same model on any hardware and under any
    parallelism. "randopt" reproduces seeds that RandOpt found on a like set-up."""
    include: list[str] = field(default_factory=list)
    """Perturb only the checkpoint tensors whose names match one of these shell-style
    patterns."""
    exclude: list[str] = field(default_factory=list)
    """Leave alone the checkpoint tensors whose names match one of these patterns."""
    scales: bool = False
    """Perturb quantisation scales too."""
    visual: bool = False
    """Perturb vision and other encoders too."""
    base: Literal["auto", "device", "host"] = "auto"
    """Where the copy of the base weights lives. "auto" takes the device if a quarter of
    its memory is then left for the KV cache."""
    drain_timeout: Annotated[float, Field(gt=0, le=86_400)] = 600.0
    """Seconds for which a switch waits for running requests before it gives up."""
    members: Annotated[int, Field(ge=0, le=MAX_MEMBERS)] = 0
    """How many members of a population may share a batch. A request names one in
    `model`, as in MODEL@seed=7,sigma=0.001."""
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)] = 1
    """The rank of the members' noise."""
    commits: Literal["float32", "stochastic"] = "float32"
    """How /commit keeps an update that is too small for the served dtype. "float32"
    adds to a float32 copy of the base, in host memory. "stochastic" needs no memory,
    but its rounding errors add up."""
    journal: str = ""
    """The folder in which each commit is saved before it is answered, or "off". Unset,
    it is vllm/perturb under $XDG_STATE_HOME or ~/.local/state."""
    snapshot_seconds: Annotated[float, Field(ge=0)] = 60.0
    """The journal saves the weights themselves once the commits since it last did have
    taken this long. A resume has only those commits to make again."""


@config(config=ConfigDict(arbitrary_types_allowed=True))
class MembersConfig(LoRAConfig):
    """Members as upstream sees them: LoRA adapters, of which a batch has so many."""

    noise: str = ""
    """What decides the layers' graphs, so that it is in the compile cache's key."""

    def verify_with_model_config(self, model_config: "ModelConfig") -> None:
        if model_config.runner_type != "draft" and not model_config.is_lora_supported:
            raise ValueError(
                f"Cannot serve members: {model_config.architecture} does not support "
                "LoRA, so nothing may be added to its layers' outputs"
            )
        super().verify_with_model_config(model_config)


def with_members(
    settings: PerturbConfig | None, adapters: LoRAConfig | None
) -> LoRAConfig | None:
    """The engine's LoRA settings, given those of its flags."""
    if settings is None or not settings.members:
        return adapters
    if adapters is not None:
        raise ValueError("--perturb-members does not work with --enable-lora")
    if settings.noise != "counter":
        raise ValueError("--perturb-members needs --perturb-noise counter")
    return MembersConfig(
        max_loras=settings.members,
        max_lora_rank=1,
        target_modules=[],  # Not the head, which would rule out prompt logprobs.
        noise=repr((settings.rank, settings.include, settings.exclude)),
    )


_FLAGS = Flags(PerturbConfig, "perturb", _VARIABLES)


def add_settings(group: argparse._ArgumentGroup) -> None:
    from vllm.engine.arg_utils import get_kwargs

    for name, kwargs in get_kwargs(PerturbConfig).items():
        if name in _VARIABLES:
            kwargs["help"] += f" {_VARIABLES[name]}=1 does the same."
        elif kwargs["default"]:
            kwargs["help"] += f" Unset, it is {kwargs['default']}."
        # Left out unless given, so that a variable can stand in.
        kwargs["default"] = argparse.SUPPRESS
        group.add_argument(_FLAGS.flag(name), **kwargs)


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("PerturbConfig", PerturbConfig.__doc__)
    group.add_argument(
        "--enable-perturb",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="Serve /perturb and its sibling routes.",
    )
    add_settings(group)


def build(args: argparse.Namespace, saved: dict[str, Any]) -> PerturbConfig:
    """A flag beats a saved setting, which beats a variable."""
    return _FLAGS.build(_FLAGS.given(args), _FLAGS.from_variables() | saved)


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Set `args.perturb_config`."""
    if not args.enable_perturb:
        if flags := _FLAGS.given(args):
            raise ValueError(f"{_FLAGS.flag(next(iter(flags)))} needs --enable-perturb")
        return
    args.perturb_config = build(args, {})
    if "rank" in _FLAGS.given(args) and not args.perturb_config.members:
        raise ValueError("--perturb-rank needs --perturb-members")
