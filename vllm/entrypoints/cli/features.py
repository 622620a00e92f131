"""Run the `vllm` subcommands that the features in `vllm.fork.registry` declare.

They run before upstream's parser is built, so they start quickly and own their exit
codes.
"""

import argparse
import sys
from importlib import import_module

from vllm.fork.registry import FEATURES


def maybe_run() -> None:
    name, *argv = sys.argv[1:] or [""]
    for feature in FEATURES:
        if feature.command and feature.name == name:
            sys.exit(import_module(feature.command).main(argv))


def add_help(subparsers: argparse._SubParsersAction) -> None:
    for feature in FEATURES:
        if feature.command:
            subparsers.add_parser(feature.name, help=feature.command_help)
