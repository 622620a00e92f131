"""`vllm poc`: the operator's commands.

Each is a module with `run(args) -> Report`. They reach a server only over HTTP.
"""

from importlib import import_module

from vllm.fork.commands.report import exit_status
from vllm.poc.cli import arguments


def main(argv: list[str]) -> int:
    def command() -> int:
        args = arguments.parse(argv)
        return import_module(f"{__name__}.{args.command}").run(args).show(args.json)

    return exit_status(command)
