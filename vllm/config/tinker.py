"""Tinker-compatible sampling: its flags."""

import argparse

from vllm import envs
from vllm.logger import init_logger

logger = init_logger(__name__)


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TinkerConfig", "Tinker-compatible sampling.")
    group.add_argument(
        "--enable-tinker",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="Serve /sample, /inference/v1/generate and the Tinker SDK's sampling "
        "routes, and accept the API key as X-API-Key too.",
    )


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Adjust the server's other arguments to these."""
    if not args.enable_tinker:
        return
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            "--enable-tinker needs the Python HTTP server, not --grpc or the Rust one"
        )
    if args.logprobs_mode.endswith("logits"):
        raise ValueError(
            f"--enable-tinker needs logprobs, not --logprobs-mode {args.logprobs_mode}"
        )
    if not args.headless:
        if (args.api_server_count or 1) > 1:
            logger.warning("Tinker's sessions are in memory, so one API server runs.")
        args.api_server_count = 1
