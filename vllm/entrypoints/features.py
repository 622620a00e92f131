"""Where the fork's features join the server: flags, routes and the API key.

A feature's package is imported only if its flag is on.
"""

import argparse
from importlib import import_module
from typing import TYPE_CHECKING

from vllm import envs
from vllm.config import perturb, poc, tinker
from vllm.config.features import Features

if TYPE_CHECKING:
    from fastapi import FastAPI

_SETTINGS = (poc, perturb, tinker)
_ROUTES = {
    "poc_config": "vllm.poc.service.routes",
    "enable_perturb": "vllm.perturb.routes",
    "enable_tinker": "vllm.tinker.routes",
}
_GUARDED_PATHS = frozenset(
    ("/perturb", "/restore", "/store_base", "/reset", "/perturbation", "/sample")
)


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    from vllm.engine.arg_utils import get_kwargs

    group = parser.add_argument_group("Features", Features.__doc__)
    for name, kwargs in get_kwargs(Features).items():
        group.add_argument("--" + name.replace("_", "-"), **kwargs)
    parser.set_defaults(enable_replay=envs.VLLM_POC_PROFILE == "gonka")
    for settings in _SETTINGS:
        settings.add_cli_args(parser)


def resolve_cli_args(args: argparse.Namespace) -> None:
    for settings in _SETTINGS:
        settings.resolve_cli_args(args)


def attach(app: "FastAPI") -> None:
    for flag, module in _ROUTES.items():
        if getattr(app.state.args, flag, None):
            import_module(module).attach(app)


def needs_key(path: str) -> bool:
    """Whole paths, as `/reset` is a prefix of routes that upstream leaves open."""
    return path.startswith(("/api/v1/", "/perturbation/")) or path in _GUARDED_PATHS
