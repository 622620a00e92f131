"""The command line."""

import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from vllm.fork.commands import values
from vllm.fork.commands.report import CommandError
from vllm.gonka.models import DECODE_LEN, MODELS, PREFILL_SEQ_LEN, WINDOW_SECONDS
from vllm.poc.cli.recording import DEFAULT_K_DIM

_EXIT_CODES = "Exit status: 0 for a pass, 2 for fraud, 1 for any error."


def _server(parser: ArgumentParser, url: bool = True) -> None:
    add = parser.add_argument_group("server").add_argument
    if url:
        local = "http://localhost:8000"
        add("--url", type=values.server_url, default=local, help=f"default: {local}")
    add(
        "--api-key",
        type=values.api_key,
        default=os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="default: $VLLM_API_KEY",
    )


def _challenge(parser: ArgumentParser, from_file: bool, model: bool = True) -> None:
    def default(text: object) -> str | None:
        return None if from_file else f"default: {text}"

    about = "Supplies what a file leaves out, and picks among its records."
    group = parser.add_argument_group("challenge", about if from_file else None)
    add = group.add_argument
    if model:
        add("--model", help=default("the server's") or "replaces the name in a file")
    for name in "--block-hash", "--public-key":
        add(name, metavar="TEXT", help=default(f"vllm-poc{name[1:]}"))
    lengths = f"{PREFILL_SEQ_LEN}, or {DECODE_LEN} with --decode"
    add("--seq-len", type=values.count, metavar="L", help=default(lengths))
    add("--k-dim", type=values.count, metavar="K", help=default(DEFAULT_K_DIM))
    for name, value in ("--stronger-rng", True), ("--no-stronger-rng", False):
        text = f"the request's poc_stronger_rng is {str(value).lower()}"
        add(name, dest="poc_stronger_rng", action="store_const", const=value, help=text)
    if not from_file:
        add("--decode", action="store_true", help="use the decode scheme")
    steps = "" if from_file else f"; default: {DECODE_LEN}"
    add("--max-tokens", type=values.index, metavar="T", help=f"decode steps{steps}")


def _stat_test(parser: ArgumentParser) -> None:
    about = (
        "By default it follows from the model and its dtype, and the report names it."
    )
    add = parser.add_argument_group("binomial test", about).add_argument
    for name, kind, metavar, text in [
        ("dist_threshold", values.distance, "T", "a nonce beyond this mismatches"),
        ("p_mismatch", values.probability, "P", "how often honest nonces may"),
        ("fraud_threshold", values.probability, "F", "a p-value below this is fraud"),
    ]:
        add("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=text)


def _round(parser: ArgumentParser, without: str) -> None:
    add = parser.add_argument_group("callbacks").add_argument
    add(
        "--listen",
        type=values.address,
        metavar="HOST[:PORT]",
        help="where to receive them; default: a free port of 127.0.0.1",
    )
    add(
        "--callback-url",
        type=values.http_url,
        metavar="URL",
        help="that address as the server reaches it, if it differs",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--round",
        action="store_true",
        help="start a round even on a server whose rounds abort and refuse chat",
    )
    add("--no-round", action="store_true", help=without)


def _fitness(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--max-fraud-chance",
        type=values.risk,
        default=0.05,
        metavar="R",
        help="the highest chance of a vote of fraud that passes; default: %(default)s",
    )


def _mine(parser: ArgumentParser) -> None:
    """Run a round and save its artifacts. Ctrl-C ends it, and they are kept."""
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--count", type=values.count, metavar="N", help="stop at this many nonces")
    add("--duration", type=values.seconds, metavar="S", help="or after S seconds")
    add("--node-id", type=values.index, default=0, metavar="I", help="the first nonce")
    add("--node-count", type=values.count, default=1, metavar="N", help="their stride")
    add("--batch-size", type=values.index, metavar="N", help="nonces in flight")
    noted = "only noted in the file; default: %(default)s"
    add("--block-height", type=values.index, default=0, metavar="H", help=noted)
    noted = "only noted in the file; default: by the model and its dtype"
    add("--dist-threshold", type=values.distance, metavar="T", help=noted)
    _round(
        parser,
        without="mine with /generate jobs, which need no callbacks and also run on "
        "perturbed weights",
    )
    _server(parser)
    _challenge(parser, from_file=False)


def _validate(parser: ArgumentParser) -> None:
    """Check a file of artifacts against a server."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--sample", type=values.count, metavar="N", help="check N nonces, not all")
    add("--seed", type=int, help="repeats a sample; default: a fresh one")
    _server(parser)
    _stat_test(parser)
    _challenge(parser, from_file=True)


def _compare(parser: ArgumentParser) -> None:
    """Compare two files of artifacts, with no server."""
    add = parser.add_argument
    add("a", type=Path, metavar="A", help="the validator's file")
    add("b", type=Path, metavar="B", help="the prover's file")
    add("--plot", type=Path, metavar="IMAGE", help="save a histogram of the distances")
    _stat_test(parser)
    _challenge(parser, from_file=True)


def _calibrate(parser: ArgumentParser) -> None:
    """Recommend a threshold and a sample size from honest and cheating pairs."""
    add = parser.add_argument
    for kind in "honest", "cheating":
        add(
            f"--{kind}",
            type=Path,
            nargs="+",
            action="append",
            required=True,
            metavar=("A", "B"),
            help=f"a validator's file and that of a prover who is {kind}, or for the "
            "decode scheme one report of `validate --json`; repeat it for more",
        )
    add("--plot", type=Path, metavar="IMAGE", help="save a plot of the distributions")
    add("--p-mismatch", type=values.probability, metavar="P", help="keep it fixed")
    for name, what, default in [
        ("--fraud-threshold", "false accusations", None),
        ("--max-missed-fraud", "missed fraud", 0.01),
    ]:
        text = f"the highest rate of {what} to accept; default: 0.01"
        add(name, type=values.risk, default=default, metavar="R", help=text)
    _challenge(parser, from_file=True)


def _selftest(parser: ArgumentParser) -> None:
    """Check a server before staking on it, and measure its rate."""
    add = parser.add_argument
    add(
        "--reference",
        type=Path,
        metavar="FILE",
        help="also check it against this trusted file, whose challenge is then used",
    )
    add(
        "--count",
        type=values.number(int, 2, 4096, "a whole number from 2 to 4096"),
        default=16,
        metavar="N",
        help="nonces in each check; default: %(default)s",
    )
    add(
        "--batch-sizes",
        type=values.number(int, 0, 4096, "a whole number from 0 to 4096"),
        nargs="*",
        default=[1, 4, 16, 0],
        metavar="N",
        help="the nonces in flight at which to measure the rate, with 0 for as many "
        "as the engine can use; default: 1 4 16 0",
    )
    add(
        "--duration",
        type=values.seconds,
        default=10,
        metavar="S",
        help="roughly the seconds for each rate; default: %(default)s",
    )
    add(
        "--replicas",
        type=values.server_url,
        nargs="+",
        default=[],
        metavar="URL",
        help="the machine's other servers, each of which is checked as --url is",
    )
    _fitness(parser)
    _round(parser, without="do not check a round and its callbacks")
    _server(parser)
    _stat_test(parser)
    _challenge(parser, from_file=False)


def _versus(parser: ArgumentParser) -> None:
    """Decide on a switch: two servers judge each other, and their pay is compared."""
    add = parser.add_argument
    add("old", type=values.server_url, metavar="OLD", help="the engine that you run")
    add("new", type=values.server_url, metavar="NEW", help="the one to replace it")
    ratio = values.number(float, 0, 1000, "a number from 0 to 1000")
    for name, kind, default, metavar, text in [
        ("--sample", values.count, 1000, "N", "nonces that each validates"),
        ("--chats", values.count, 42, "N", "answers that each replays"),
        ("--chat-tokens", values.count, 256, "N", "the most tokens in an answer"),
        ("--duration", values.seconds, WINDOW_SECONDS, "S", "the window of a round"),
        ("--min-ratio", ratio, 0.98, "R", "the least paid nonces, new over old"),
    ]:
        text += "; default: %(default)s"
        add(name, type=kind, default=default, metavar=metavar, help=text)
    _fitness(parser)
    _round(parser, without="do not compare paid nonces")
    _server(parser, url=False)
    _stat_test(parser)
    _challenge(parser, from_file=False)


def _tune(parser: ArgumentParser) -> None:
    """Find the flags with which this machine is paid most. Give the server's present
    flags after `--`."""
    add = parser.add_argument
    add("model", metavar="MODEL")
    add(
        "--reference",
        type=Path,
        metavar="FILE",
        help="a trusted file, whose challenge is mined and which each setting must "
        "pass against; default: the artifacts of the first setting that starts",
    )
    add(
        "--try",
        dest="changes",
        type=shlex.split,
        action="append",
        metavar="'[NAME=VALUE] [FLAGS]'",
        help="a change to try, in place of the built-in ones; repeat it for more",
    )
    add("--gpus", type=values.count, metavar="N", help="default: all that are visible")
    for name, default, metavar, text in [
        ("--budget", 180, "MINUTES", "stop after this long"),
        ("--start-timeout", 1200, "S", "give up on a start that takes longer"),
    ]:
        text += "; default: %(default)s"
        add(name, type=values.seconds, default=default, metavar=metavar, help=text)
    text = f"the window of each round; default: an earlier run's, or {WINDOW_SECONDS}"
    add("--duration", type=values.seconds, metavar="S", help=text)
    add(
        "--state",
        type=Path,
        default=Path("vllm-poc-tune"),
        metavar="FOLDER",
        help="results and logs, from which a later run resumes; default: %(default)s",
    )
    text = "start settings again that ended in an error, or have only an estimate"
    add("--retry", action="store_true", help=text)
    _fitness(parser)
    _stat_test(parser)
    _challenge(parser, from_file=False, model=False)


def _audit(parser: ArgumentParser) -> None:
    """Check who sampled the answers in a log of chat requests and responses."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--model", help="replaces the name in the requests")
    default = "default: the network's, for the server's model"
    text = f"the share of an honest answer's tokens that may miss; {default}"
    add("--miss-rate", type=values.probability, metavar="F", help=text)
    text = f"the widest gap of an honest token; {default}"
    add("--gap-limit", type=values.distance, metavar="G", help=text)
    text = "the highest mean margin of an honest host's tokens; default: no limit"
    add("--margin-limit", type=values.distance, metavar="M", help=text)
    text = "the share of answers that a verdict may leave out; default: %(default)s"
    add("--max-skipped", type=values.probability, default=0.1, metavar="F", help=text)
    text = "the executor's context, which explains an answer that ends there"
    add("--max-model-len", type=values.count, metavar="N", help=text)
    add(
        "--concurrency",
        type=values.number(int, 1, 100, "a whole number from 1 to 100"),
        default=16,
        metavar="N",
        help="answers in flight; default: %(default)s",
    )
    _server(parser)


def _fill_challenge(args: Namespace) -> None:
    for name in "block_hash", "public_key":
        if getattr(args, name) is None:
            setattr(args, name, f"vllm-poc-{name.replace('_', '-')}")
    if args.decode:
        args.seq_len = args.seq_len or DECODE_LEN
        if args.max_tokens is None:
            args.max_tokens = DECODE_LEN
        args.poc_stronger_rng = None  # The decode scheme ignores it.
    elif args.max_tokens is not None:
        raise CommandError("--max-tokens needs --decode")
    else:
        args.seq_len = args.seq_len or PREFILL_SEQ_LEN
        args.k_dim = args.k_dim or DEFAULT_K_DIM


def parse(argv: list[str]) -> Namespace:
    parser = ArgumentParser(
        "vllm poc", description="Proof of Compute from the shell.", epilog=_EXIT_CODES
    )
    commands = parser.add_subparsers(dest="command", required=True)
    on_files = _mine, _validate, _compare, _calibrate
    for add_arguments in *on_files, _selftest, _versus, _tune, _audit:
        about = add_arguments.__doc__
        command = commands.add_parser(
            add_arguments.__name__.lstrip("_"),
            help=about,
            description=about,
            epilog=_EXIT_CODES,
            allow_abbrev=False,  # Or a new flag could break someone's script.
        )
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument(
            "--network",
            choices=MODELS,
            help="use the network's threshold and binomial test for this model",
        )
        add_arguments(command)
    end = argv.index("--") if argv[:1] == ["tune"] and "--" in argv else len(argv)
    argv, server_flags = argv[:end], argv[end + 1 :]
    # As everywhere in vLLM, a flag may be spelled with underscores.
    args = parser.parse_args(
        [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), arg) for arg in argv],
        Namespace(server_flags=server_flags),
    )
    if "decode" in args and not getattr(args, "reference", None):
        _fill_challenge(args)
    return args
