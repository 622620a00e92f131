"""`vllm poc`: the operator's commands.

Each is a module with `run(args) -> Report`. They reach a server only over HTTP. The
report is all that goes to stdout; progress, notes and errors go to stderr.
"""

from importlib import import_module

from vllm.fork import commands
from vllm.poc.cli import arguments


def main(argv: list[str]) -> int:
    def command() -> int:
        args = arguments.parse(argv)
        report = import_module(f"{__name__}.{args.command}").run(args)
        report.show(args.json)
        return report.exit

    return commands.run(command)
