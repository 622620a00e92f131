"""Tinker-compatible sampling: its flags."""

import argparse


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
    if args.enable_tinker and args.logprobs_mode.endswith("logits"):
        raise ValueError(
            f"--enable-tinker needs logprobs, not --logprobs-mode {args.logprobs_mode}"
        )
