"""Seeded weight perturbation: its flags."""

import argparse


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("PerturbConfig", "Seeded weight perturbation.")
    group.add_argument(
        "--enable-perturb",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="Serve /perturb and its sibling routes.",
    )


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Adjust the server's other arguments to these."""
    if args.enable_perturb and not args.headless:
        args.api_server_count = 1
