"""Seeded weight perturbation: its settings and their flags.

This stands outside `vllm.perturb`, which loads only when perturbation is enabled.
"""

import argparse
import os
from dataclasses import field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from vllm import envs
from vllm.config.utils import config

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


def _flag(name: str) -> str:
    return "--perturb-" + name.replace("_", "-")


def add_settings(group: argparse._ArgumentGroup) -> None:
    from vllm.engine.arg_utils import get_kwargs

    for name, kwargs in get_kwargs(PerturbConfig).items():
        if name in _VARIABLES:
            kwargs["help"] += f" {_VARIABLES[name]}=1 does the same."
        elif kwargs["default"]:
            kwargs["help"] += f" Unset, it is {kwargs['default']}."
        # Left out unless given, so that a variable can stand in.
        kwargs["default"] = argparse.SUPPRESS
        group.add_argument(_flag(name), **kwargs)


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("PerturbConfig", PerturbConfig.__doc__)
    group.add_argument(
        "--enable-perturb",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="Serve /perturb and its sibling routes.",
    )
    add_settings(group)


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    keys = {f.name: f"perturb_{f.name}" for f in fields(PerturbConfig)}
    return {name: getattr(args, key) for name, key in keys.items() if key in args}


def build(args: argparse.Namespace, saved: dict[str, Any]) -> PerturbConfig:
    """A flag beats a saved setting, which beats a variable."""
    variables = {n: os.environ[v] for n, v in _VARIABLES.items() if os.environ.get(v)}
    flags = _flags(args)
    settings: dict[str, Any] = {**variables, **saved, **flags}
    try:
        return PerturbConfig(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = _flag(name) if name in flags else _VARIABLES[name]
        raise ValueError(f"{source}={first['input']!r}: {first['msg']}") from None


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Set `args.perturb_config`, and adjust the server's other arguments to it."""
    if not args.enable_perturb:
        if flags := _flags(args):
            raise ValueError(f"{_flag(next(iter(flags)))} needs --enable-perturb")
        return
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            "--enable-perturb needs the Python HTTP server, not --grpc or the Rust one"
        )
    args.perturb_config = build(args, {})
    if not args.headless:
        # One process must see every request, to hold them back during a switch.
        args.api_server_count = 1
