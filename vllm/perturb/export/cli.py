"""The command line of an export."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from vllm.fork.commands import files, values
from vllm.fork.commands.report import CommandError, exit_status
from vllm.fork.commands.signals import interruptible
from vllm.perturb import recipes
from vllm.perturb.errors import PerturbError
from vllm.perturb.export import destination
from vllm.perturb.state import Recipe, Term, Terms

if TYPE_CHECKING:
    from vllm.perturb.ranks import Listing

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
    source.add_argument(
        "--server",
        metavar="URL",
        type=values.server_url,
        help="Copy the weights that a server holds. No model is loaded.",
    )
    export.add_argument("--sigma", type=float)
    export.add_argument("--negate", action="store_true")
    export.add_argument("--rank", type=int, help="For a member: its server's rank.")
    export.add_argument(
        "--api-key",
        type=values.api_key,
        default=os.environ.get("VLLM_API_KEY"),
        help="That of --server. Unset, it is VLLM_API_KEY.",
    )
    return parser


def _chosen(args: argparse.Namespace) -> Recipe | list[Term]:
    try:
        if args.state is None:
            if args.sigma is None:
                raise ValueError("--seed needs --sigma")
            return [Term(**{key: vars(args)[key] for key in Term.model_fields})]
        if args.state == "-":
            text = files.decode(sys.stdin.buffer.read(), "stdin")
        else:
            text = files.read_text(Path(args.state), recipes.MAX_BYTES)
        if text.lstrip().startswith("["):
            return TypeAdapter(Terms).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or args.state
        raise ValueError(f"{place}: {first['msg']}") from None
    recipe = recipes.parse(text.encode())
    recipes.history_of(recipe)  # Verifies it, before a flag can change its settings.
    return recipe


def _engine_parser(model: str) -> argparse.ArgumentParser:
    # Imported late, so that --help and mistakes are answered at once.
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser("vllm perturb export"))
    parser.set_defaults(model=model, enforce_eager=True)
    return parser


def _report(output: Path, made: "Listing") -> str:
    recipe = made.recipe
    ranks = recipes.ranks_of(recipe)
    num_touched, num_skipped = made.coverage.count(bool(ranks) and 0 not in ranks)
    return (
        f"Wrote {output} in {recipe.dtype}: {num_touched} tensors perturbed, "
        f"{num_skipped} left as they were"
    )


def _export(
    model: str, output: Path, chosen: Recipe | list[Term], rest: list[str]
) -> str:
    from vllm.config import perturb
    from vllm.engine.arg_utils import EngineArgs
    from vllm.perturb.export.checkpoint import export

    parser = _engine_parser(model)
    perturb.add_settings(parser.add_argument_group())
    saved: dict[str, Any] = {}
    if isinstance(chosen, Recipe):
        saved = chosen.settings.model_dump() | {"commits": chosen.commits}
        # Only RandOpt's noise depends on how the weights are cut.
        size = chosen.tensor_parallel_size if saved["noise"] == "randopt" else 1
        parser.set_defaults(dtype=chosen.dtype, tensor_parallel_size=size)
    args = parser.parse_args(rest)
    args.perturb_config = perturb.build(args, saved | {"journal": "off"})
    config = EngineArgs.from_cli_args(args).create_engine_config()
    if config.parallel_config.data_parallel_size > 1:
        raise ValueError("one replica is enough: leave --data-parallel-size out")
    recipe = recipes.blank(config)
    if isinstance(chosen, Recipe):
        recipe.checkpoint, recipe.origin = chosen.checkpoint, chosen.origin
        recipe.stored, recipe.terms = chosen.stored, chosen.terms
    else:
        recipe.terms = chosen
    recipes.seal(recipe)
    return _report(output, export(config, recipe, output))


def _export_served(args: argparse.Namespace, output: Path, rest: list[str]) -> str:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.perturb.export.checkpoint import export_served
    from vllm.perturb.export.remote import RemoteWeights

    server = RemoteWeights(args.server, args.api_key)
    parser = _engine_parser(args.model)
    parser.set_defaults(dtype=server.listing.recipe.dtype)
    config = EngineArgs.from_cli_args(parser.parse_args(rest)).create_engine_config()
    export_served(config, server, output)
    return _report(output, server.listing)


def main(argv: list[str]) -> int:
    def command() -> int:
        try:
            has_term = args.sigma is not None or args.negate or args.rank is not None
            if has_term and args.seed is None:
                raise ValueError("--sigma, --negate and --rank go with --seed")
            chosen = None if args.server else _chosen(args)
            output = args.output.resolve()
            destination.check(output)
            if chosen is None:
                print(_export_served(args, output, rest))
            else:
                print(_export(args.model, output, chosen, rest))
        except OSError as error:
            cause = f"nothing was exported to {args.output}: {error}"
            raise CommandError(cause) from None
        except (ValueError, PerturbError) as error:
            raise CommandError(str(error)) from None
        return 0

    args, rest = _parser().parse_known_args(argv)
    with interruptible():
        return exit_status(command)
