"""`vllm poc`: the operator's commands.

Each is a module with `run(args) -> Report`. They reach a server only over HTTP. The
report is all that goes to stdout; progress, notes and errors go to stderr.
"""

from importlib import import_module

from vllm.poc.cli import arguments
from vllm.poc.cli.report import CommandError, Exit, tell


def main(argv: list[str]) -> int:
    try:
        args = arguments.parse(argv)
        report = import_module(f"{__name__}.{args.command}").run(args)
    except SystemExit as stop:  # From argparse, whose 2 would read as fraud.
        return Exit.ERROR if stop.code else Exit.PASS
    except CommandError as error:
        tell("error", str(error))
        return Exit.ERROR
    except KeyboardInterrupt:
        tell("error", "interrupted")
        return Exit.ERROR
    report.show(args.json)
    return report.exit
