"""`vllm perturb export`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vllm.exceptions import GracefulHTTPError
from vllm.fork import commands
from vllm.perturb.state import Recipe, Term, Terms

_EPILOG = """Other flags are those of `vllm serve`, such as --dtype, --perturb-exclude
and --tensor-parallel-size. A recipe brings its server's dtype and settings."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("vllm perturb")
    export = parser.add_subparsers(dest="command", required=True).add_parser(
        "export",
        help="Write perturbed weights as a Hugging Face checkpoint.",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    export.add_argument("model", help="The checkpoint that was served.")
    export.add_argument("output", type=Path, help="A new or empty folder.")
    source = export.add_mutually_exclusive_group(required=True)
    source.add_argument("--seed", type=int, help="One perturbation, with --sigma.")
    source.add_argument(
        "--state",
        metavar="FILE",
        help="The reply of GET /perturbation or /perturbation/recipe; - reads stdin.",
    )
    export.add_argument("--sigma", type=float)
    export.add_argument("--negate", action="store_true")
    return parser


def _chosen(args: argparse.Namespace) -> Recipe | list[Term]:
    try:
        if args.state is None:
            if args.sigma is None:
                raise ValueError("--seed needs --sigma")
            return [Term(seed=args.seed, sigma=args.sigma, negate=args.negate)]
        if args.sigma is not None or args.negate:
            raise ValueError("--sigma and --negate go with --seed, not --state")
        if args.state == "-":
            text = commands.decode(sys.stdin.buffer.read(), "stdin")
        else:
            text = commands.read_text(Path(args.state))
        if text.lstrip().startswith("["):
            return TypeAdapter(Terms).validate_json(text)
        return Recipe.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or args.state
        raise ValueError(f"{place}: {first['msg']}") from None


def _export(
    model: str, output: Path, chosen: Recipe | list[Term], rest: list[str]
) -> str:
    # Imported late, so that --help and mistakes are answered at once.
    from vllm.config import perturb
    from vllm.engine.arg_utils import EngineArgs
    from vllm.perturb.export import export
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser("vllm perturb export"))
    perturb.add_settings(parser.add_argument_group())
    parser.set_defaults(model=model, enforce_eager=True)
    saved: dict[str, Any] = {}
    stored: list[list[Term]] = []
    if isinstance(chosen, list):
        terms = chosen
    else:
        saved, stored, terms = chosen.settings.model_dump(), chosen.stored, chosen.terms
        # Only RandOpt's noise depends on how the weights are cut.
        size = chosen.tensor_parallel_size if saved["noise"] == "randopt" else 1
        parser.set_defaults(dtype=chosen.dtype, tensor_parallel_size=size)
    args = parser.parse_args(rest)
    args.perturb_config = perturb.build(args, saved)
    config = EngineArgs.from_cli_args(args).create_engine_config()
    if config.parallel_config.data_parallel_size > 1:
        raise ValueError("one replica is enough: leave --data-parallel-size out")
    recipe = Recipe.of(config, stored, terms)
    coverage = export(config, recipe, output)
    return (
        f"Wrote {output} in {recipe.dtype}: {len(coverage.touched)} tensors perturbed, "
        f"{len(coverage.skipped)} left as they were"
    )


def main(argv: list[str]) -> int:
    def command() -> int:
        try:
            chosen, output = _chosen(args), args.output.resolve()
            if output.exists() and (not output.is_dir() or any(output.iterdir())):
                raise ValueError(f"{args.output} exists, and is not an empty folder")
            print(_export(args.model, output, chosen, rest))
        except (ValueError, OSError, GracefulHTTPError) as error:
            raise commands.CommandError(str(error)) from None
        return 0

    args, rest = _parser().parse_known_args(argv)
    return commands.run(command)
