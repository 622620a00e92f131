"""The fork's subcommands.

They run before upstream's parser is built, so they start quickly and own their exit
codes. Each module has `main(argv) -> int`.
"""

import argparse
import sys
from importlib import import_module

_COMMANDS = {
    "poc": ("vllm.poc.cli", "Mine, validate, compare and calibrate Proof of Compute."),
    "parity": ("vllm.parity.cli", "Check that this fork decodes as plain vLLM does."),
    "perturb": ("vllm.perturb.cli", "Export perturbed weights as a checkpoint."),
}


def maybe_run() -> None:
    name, *argv = sys.argv[1:] or [""]
    if name in _COMMANDS:
        sys.exit(import_module(_COMMANDS[name][0]).main(argv))


def add_help(subparsers: argparse._SubParsersAction) -> None:
    for name, (_, text) in _COMMANDS.items():
        subparsers.add_parser(name, help=text)
