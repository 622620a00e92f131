"""The fork's features, each declared once.

Modules are given by name, so a feature's package is imported only when it is used.
This file is read at every start of the `vllm` command, and must stay quick to import.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from vllm import envs


@dataclass(frozen=True)
class Feature:
    name: str
    """Its subcommand is `vllm NAME`, and messages call it `--enable-NAME`."""
    is_on: Callable[[Namespace], bool] = lambda args: False
    """Asked with the server's arguments, once `settings` has resolved them."""
    settings: str | None = None
    """A module with `add_cli_args(parser)` and `resolve_cli_args(args)`. Every
    feature's flags are added before any are resolved."""
    routes: str | None = None
    """A module with `attach(app)`. The API key guards every route that it adds, and
    its middleware wraps that of the features listed before it."""
    needs_engine: bool = True
    """If so, `vllm launch render` leaves its routes out."""
    is_private: bool = False
    """If so, `fork/exposure.py` keeps other machines and web pages from its routes."""
    inference_paths: Mapping[str, HTTPStatus] = field(default_factory=dict)
    """Its routes that run the model, with the status that asks a caller to wait."""
    key_header: str | None = None
    """A header that may carry the API key in place of `Authorization`."""
    needs_one_server: str | None = None
    """The reason, if it needs exactly one API server, and the Python one."""
    command: str | None = None
    """A module with `main(argv) -> int`."""
    command_help: str = ""


FEATURES = (
    Feature(
        "poc",
        is_on=lambda args: "poc_config" in args and args.poc_config is not None,
        settings="vllm.config.poc",
        routes="vllm.poc.service.routes",
        is_private=True,
        needs_one_server="PoC keeps one round and one queue",
        command="vllm.poc.cli",
        command_help="Mine, validate, check and tune Proof of Compute.",
    ),
    Feature(
        "parity",
        command="vllm.parity.cli",
        command_help="Check that this fork decodes as plain vLLM does.",
    ),
    Feature(
        "perturb",
        is_on=lambda args: args.enable_perturb,
        settings="vllm.config.perturb",
        routes="vllm.perturb.service.routes",
        is_private=True,
        needs_one_server="A weight switch must see every request",
        command="vllm.perturb.export.cli",
        command_help="Export perturbed weights as a checkpoint.",
    ),
    Feature(
        "tinker",
        is_on=lambda args: args.enable_tinker,
        settings="vllm.config.tinker",
        routes="vllm.tinker.routes",
        is_private=True,
        inference_paths={
            "/sample": HTTPStatus.SERVICE_UNAVAILABLE,
            # The SDK asks again each second after a 429, but backs off after a 503.
            "/api/v1/asample": HTTPStatus.TOO_MANY_REQUESTS,
        },
        key_header="X-API-Key",
        needs_one_server="Tinker's sessions are in memory",
    ),
    Feature(
        "guards",
        is_on=lambda args: True,
        routes="vllm.guards.routes",
        needs_engine=False,
    ),
    Feature(
        "gonka",
        is_on=lambda args: envs.VLLM_POC_PROFILE == "gonka",
        settings="vllm.gonka.profile",
        routes="vllm.gonka.release.routes",
        needs_engine=False,
    ),
    # Last, so that it sees what the gates of the others answer.
    Feature(
        "replay",
        is_on=lambda args: args.enable_replay,
        routes="vllm.replay.service.routes",
    ),
)


def enabled(args: Namespace) -> list[Feature]:
    return [feature for feature in FEATURES if feature.is_on(args)]
