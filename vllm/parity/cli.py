"""The command line."""

import argparse
import math
import os
import shlex
from pathlib import Path

from yarl import URL

from vllm.fork.commands import values
from vllm.fork.commands.report import exit_status, progress
from vllm.fork.commands.signals import interruptible
from vllm.parity import prompts, states
from vllm.parity.run import Run

_gap = values.number(float, math.ulp(0), values.MAX_INT, "above 0")


def _url(text: str) -> URL:
    if "://" not in text:
        raise argparse.ArgumentTypeError("must be like http://localhost:8000")
    return values.server_url(text)


def _states(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(names) <= states.FLAGS.keys():
        raise argparse.ArgumentTypeError(f"must be some of {','.join(states.FLAGS)}")
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vllm parity",
        usage="vllm parity MODEL [options] [flags of vllm serve]",
        description="Check that this fork decodes the same tokens as plain vLLM. Any "
        "other flag, such as --dtype, goes to both servers.",
        epilog="Exit code: 0 if they agree, 2 if they differ, 1 for any error.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's name or folder")
    reference = parser.add_mutually_exclusive_group().add_argument
    reference(
        "--reference-python",
        type=Path,
        metavar="PATH",
        default=Path(".venv-stock/bin/python"),
        help="the Python of a plain install (default: %(default)s, from `make stock`)",
    )
    reference("--reference-url", type=_url, metavar="URL", help="or a running one")
    add(
        "--reference-api-key",
        type=values.api_key,
        metavar="KEY",
        help="the key of --reference-url",
    )
    add("--url", type=_url, help="a running fork, in place of starting one")
    add(
        "--api-key",
        type=values.api_key,
        metavar="KEY",
        default=os.environ.get("VLLM_API_KEY"),
        help="the key of --url (default: VLLM_API_KEY)",
    )
    add(
        "--fork-args",
        type=shlex.split,
        default=[],
        metavar="FLAGS",
        help="flags for the fork's server alone, as --fork-args='--flag value'",
    )
    add(
        "--states",
        type=_states,
        help="the fork's states (default: idle,mining,restored; idle with --url)",
    )
    add("--prompts", type=Path, metavar="FILE", help="text, .jsonl or .json")
    add("--max-tokens", type=values.count, default=64, metavar="N", help="default: 64")
    add(
        "--near-tie",
        type=_gap,
        default=0.25,
        metavar="GAP",
        help="the largest logprob gap that counts as a near-tie (default: 0.25)",
    )
    add("--allow-near-ties", action="store_true", help="let near-ties pass")
    add(
        "--timeout",
        type=values.seconds,
        default=1800,
        metavar="SECONDS",
        help="for a server's start, and for each reply (default: 1800)",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    args, serve_args = parser.parse_known_args(argv)
    args.serve_args = [flag for flag in serve_args if flag != "--"]
    if args.url and args.reference_url and args.serve_args:
        parser.error(f"no server is started to take {shlex.join(args.serve_args)}")
    if args.url and args.fork_args:
        parser.error("--fork-args cannot change the running server of --url")
    # A server that is already running is not made to mine or perturbed unless asked.
    args.states = args.states or (["idle"] if args.url else list(states.FLAGS))
    return args


def main(argv: list[str]) -> int:
    def command() -> int:
        args = _parse(argv)
        chosen = prompts.read(args.prompts) if args.prompts else prompts.BUILT_IN
        total = len(chosen) * (1 + len(args.states))
        with interruptible(), progress("", total, unit=" prompts") as bar:
            findings = Run(args, chosen, bar).findings()
        return findings.report().show(args.json)

    return exit_status(command)
