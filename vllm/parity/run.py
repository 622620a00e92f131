"""Run every prompt on the reference, stop it if we started it, then run the fork."""

import secrets
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from tqdm import tqdm
from yarl import URL

from vllm.fork.commands.client import Client
from vllm.fork.commands.report import CommandError
from vllm.parity import installs, states
from vllm.parity.client import Engine, is_fork
from vllm.parity.compare import Answer, compare
from vllm.parity.findings import Findings
from vllm.parity.prompts import Prompt

_SELF_COMPARISON = (
    "the reference is in fact this fork ({}), so the comparison would prove nothing. "
    "`make stock` builds a plain vLLM"
)


class Run:
    def __init__(self, args: Namespace, prompts: Sequence[Prompt], bar: tqdm) -> None:
        self._args = args
        self._prompts = prompts
        self._bar = bar

    def findings(self) -> Findings:
        args = self._args
        # The quick checks come first, so that they fail before a model loads.
        if not args.reference_url and installs.holds_fork(args.reference_python):
            raise CommandError(_SELF_COMPARISON.format(args.reference_python))
        running_fork = self._connect("fork", args.url, args.api_key)
        running_reference = self._connect(
            "reference", args.reference_url, args.reference_api_key
        )

        with (
            nullcontext(running_reference)
            if running_reference
            else self._start("reference", args.reference_python, [])
        ) as reference:
            expected = self._decode(reference, "reference", secrets.token_hex())
        if not all(answer.token_ids for answer in expected):
            raise CommandError("the reference gave an empty answer")

        flags = states.flags(args.states) + args.fork_args
        with (
            nullcontext(running_fork)
            if running_fork
            else self._start("fork", Path(sys.executable), flags)
        ) as fork:
            findings = Findings.between(args, self._prompts, reference, fork)
            for state in args.states:
                pairs = list(zip(expected, self._decode_in(state, fork), strict=True))
                if any(a.prompt_token_ids != b.prompt_token_ids for a, b in pairs):
                    raise CommandError(
                        "the engines tokenise the prompts differently: do they serve "
                        "the same checkpoint?"
                    )
                findings.states[state] = [
                    compare(*pair, args.near_tie) for pair in pairs
                ]
        return findings

    def _identify(self, client: Client) -> Engine:
        engine = Engine(client, self._args.timeout)
        engine.identify(self._args.model)
        if engine.name == "the reference" and is_fork(engine.version):
            raise CommandError(_SELF_COMPARISON.format(engine.version))
        if engine.name == "the fork" and not is_fork(engine.version):
            raise CommandError(f"--url runs vLLM {engine.version}, not this fork")
        return engine

    def _connect(self, name: str, url: URL | None, key: str | None) -> Engine | None:
        if url is None:
            return None
        return self._identify(Client(url, key, f"the {name}", use_proxy=True))

    @contextmanager
    def _start(self, name: str, python: Path, flags: list[str]) -> Iterator[Engine]:
        args = self._args
        self._bar.set_description(f"starting the {name}")
        flags = args.serve_args + flags
        with installs.serving(name, python, args.model, flags, args.timeout) as client:
            yield self._identify(client)

    def _decode_in(self, state: str, fork: Engine) -> list[Answer]:
        # A fresh cache salt keeps this pass from reusing an earlier pass's KV cache.
        salt = secrets.token_hex()
        with ExitStack() as stack:
            before_each = None
            if state == "mining":
                before_each = stack.enter_context(
                    states.mining(fork, self._args.timeout)
                )
            elif state == "restored":
                with states.perturbed(fork):
                    # These requests cache perturbed KV under the same salt on purpose:
                    # restoring the weights must drop it.
                    for prompt in self._prompts:
                        fork.decode(prompt, 1, salt)
            return self._decode(fork, state, salt, before_each)

    def _decode(
        self,
        engine: Engine,
        title: str,
        salt: str,
        before_each: Callable[[], None] | None = None,
    ) -> list[Answer]:
        """Run the prompts one at a time, since a batch's shape changes the rounding."""
        self._bar.set_description(title)
        answers = []
        for number, prompt in enumerate(self._prompts, 1):
            if before_each is not None:
                before_each()
            try:
                answers.append(engine.decode(prompt, self._args.max_tokens, salt))
            except CommandError as error:
                raise CommandError(f"prompt {number}: {error}") from None
            self._bar.update()
        return answers
