"""Tinker-compatible sampling: its flags."""

import argparse


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TinkerConfig", "Tinker-compatible sampling.")
    group.add_argument(
        "--enable-tinker",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="Serve /sample and the Tinker SDK's sampling routes.",
    )


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Adjust the server's other arguments to these."""
    if args.enable_tinker and not args.headless:
        args.api_server_count = 1
