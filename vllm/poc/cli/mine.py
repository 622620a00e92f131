"""`vllm poc mine`: mine nonces on a server, and save their artifacts to a file.

However the command ends, its round is stopped and what has arrived is saved.
"""

import asyncio
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from vllm.fork.commands.report import CommandError, Report, progress, tell
from vllm.fork.commands.signals import on_signals
from vllm.poc import artifacts
from vllm.poc.cli import dtypes, receiver, rounds, writing
from vllm.poc.cli.choice import choose
from vllm.poc.cli.client import PocClient, work
from vllm.poc.cli.keeping import Keeper
from vllm.poc.cli.recording import DEFAULT_K_DIM, Answers, Challenge

_ARTIFACT_BYTES = 32  # Its JSON, without its answer.


class Miner:
    def __init__(
        self,
        args: Namespace,
        client: PocClient,
        challenge: Challenge,
        header: dict[str, Any],
    ) -> None:
        self._args = args
        self._client = client
        self._challenge = challenge
        self._header = header
        self._keeper = Keeper(args.output, challenge.decode)
        self.interrupted = asyncio.Event()
        self.answers: Answers = {}
        self.nonces_per_minute = 0.0
        self.weights: dict[str, Any] = {}
        """The server's `weight_version`, if its weights are perturbed."""

    def save(self) -> int:
        """The number of artifacts that the output now holds."""
        kept = {n: self.answers[n] for n in sorted(self.answers)[: self._args.count]}
        self._keeper.save(self._header | self.weights, kept)
        return len(kept)

    async def _run(
        self, mine: Callable[[Callable[[int], None]], Coroutine[Any, Any, None]]
    ) -> None:
        """Show and keep `mine`'s work, until it ends, time is up or a signal comes."""
        count, duration, start = self._args.count, self._args.duration, time.monotonic()
        by_time = duration is not None and count is None
        shape = "{l_bar}{bar}| " if count or duration else "{desc}: "
        with progress(
            "mining",
            duration if by_time else count,
            bar_format=shape + "{elapsed}{postfix}",
        ) as bar:

            def show(num_mined: int) -> None:
                self._keeper.note(self._header | self.weights, self.answers)
                done = time.monotonic() - start if by_time else num_mined
                bar.n = min(done, bar.total or done)
                rate = f"{self.nonces_per_minute:,.0f} a minute"
                bar.set_postfix_str(f"{num_mined:,} nonces, {rate}")

            mining = asyncio.create_task(mine(show))
            signalled = asyncio.create_task(self.interrupted.wait())
            tasks = [mining, signalled]
            await asyncio.wait(
                tasks, timeout=duration, return_when=asyncio.FIRST_COMPLETED
            )
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not mining.cancelled():
            mining.result()

    async def with_round(self) -> None:
        args = self._args
        share = {"node_id": args.node_id, "node_count": args.node_count}
        body = work(self._challenge, args.batch_size) | share
        where = args.listen, args.callback_url
        async with rounds.running(self._client, body, self.answers, *where) as round_:

            async def mine(show: Callable[[int], None]) -> None:
                def on_progress() -> None:
                    self.nonces_per_minute = 60 * round_.nonces_per_second
                    show(round_.num_mined)

                await round_.watch(args.count, on_progress)

            await self._run(mine)
        self.nonces_per_minute = 60 * round_.nonces_per_second

    async def with_jobs(self) -> None:
        args = self._args
        nonces = range(args.node_id, 2**31, args.node_count)[: args.count]

        async def mine(show: Callable[[int], None]) -> None:
            start = time.monotonic()
            for job in self._client.in_jobs(nonces):
                answers, reply = await self._client.generate(
                    self._challenge, job, args.batch_size
                )
                # No nonce of this job gave a finite result.
                if not answers and self.answers:
                    continue
                if not answers:
                    raise CommandError("the model gave no finite result for any nonce")
                weights = {k: v for k, v in reply.items() if k == "weight_version"}
                if self.answers and weights != self.weights:
                    raise CommandError("the server's weights changed while mining")
                self.weights = weights
                self.answers |= answers
                seconds = time.monotonic() - start
                self.nonces_per_minute = 60 * len(self.answers) / seconds
                show(len(self.answers))

        await self._run(mine)


async def _header(
    args: Namespace, client: PocClient, challenge: Challenge, source: str
) -> dict[str, Any]:
    models = await client.names_of(challenge.model)
    dtype = await dtypes.of_server(client)
    test = choose(args, challenge.decode, models, dtype, dtype).strict
    k_dim = challenge.k_dim or DEFAULT_K_DIM
    header = {
        "model": challenge.model,
        "seq_len": challenge.seq_len,
        "k_dim": k_dim,
        "block_hash": challenge.block_hash,
        "block_height": args.block_height,
        "public_key": challenge.public_key,
        "node_id": args.node_id,
        "node_count": args.node_count,
        "dist_threshold": test.dist_threshold,
        "additional_args": [],
        "source": source,
        "generated_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "encoding": artifacts.encoding(k_dim),
    }
    header |= challenge.stated()
    if challenge.decode:
        header |= {"decode": True, "scheme": "decode"}
    return header | ({"dtype": dtype} if dtype else {})


def _report(args: Namespace, challenge: Challenge, miner: Miner, count: int) -> Report:
    fields = {
        "output": str(args.output),
        **challenge.stated(),
        **miner.weights,
        "n_artifacts": count,
        "nonces_per_minute": miner.nonces_per_minute,
        "interrupted": miner.interrupted.is_set(),
    }
    rows = [
        ("challenge", str(challenge)),
        *((key, str(value)) for key, value in miner.weights.items()),
        ("rate", f"{miner.nonces_per_minute:,.0f} nonces a minute"),
        ("saved", f"{count:,} artifacts to {args.output}"),
    ]
    return Report(fields, rows)


async def _against_a_round(args: Namespace, client: PocClient) -> str | None:
    if client.is_manager:
        # A node manager would start the round on every replica, and its status does
        # not say whose round is running.
        return "is a node manager"
    launch = None if args.round else await client.launch()
    if launch and rounds.aborts_chat(launch):
        return "would abort chat for a round, which --round allows"
    return None


async def _mine(args: Namespace) -> Report:
    client = await PocClient.connect(args.url, args.api_key)
    source = f"vllm poc mine, on vLLM {await client.version()}"
    challenge = await client.with_model(Challenge.of(args))
    header = await _header(args, client, challenge, source)
    if not args.no_round and (cause := await _against_a_round(args, client)):
        tell("note", f"{client.name} {cause}, so jobs do the mining")
        args.no_round = True
    miner = Miner(args, client, challenge, header)
    # Catch signals until the file is written, so a second Ctrl-C loses nothing.
    with on_signals(miner.interrupted.set):
        try:
            await (miner.with_jobs() if args.no_round else miner.with_round())
        except BaseException:
            try:
                if miner.answers:
                    count = miner.save()
                    tell("note", f"saved {count:,} artifacts to {args.output}")
            except CommandError as second:  # It must not hide the first.
                tell("error", str(second))
            raise
        if not miner.answers:
            raise CommandError("no nonce was finished, so nothing is saved")
        return _report(args, challenge, miner, miner.save())


def _num_bytes(args: Namespace) -> int:
    """The least room that the file and its journal take."""
    answer = args.max_tokens + 1 if args.decode else 8 * args.k_dim // 3
    count = 1 if args.duration else args.count or 1
    return 2 * count * (_ARTIFACT_BYTES + answer)


def run(args: Namespace) -> Report:
    if not args.no_round:
        receiver.check_reachable(args.url, args.listen, args.callback_url)
    writing.check_writable(args.output, _num_bytes(args))
    return asyncio.run(_mine(args))
