"""`vllm poc mine`: mine nonces on a server, and save their artifacts to a file.

However the command ends, its round is stopped and what has arrived is saved.
"""

import asyncio
import ipaddress
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from yarl import URL

from vllm.poc import artifacts
from vllm.poc.cli import verdicts, writing
from vllm.poc.cli.client import Client, connect, work
from vllm.poc.cli.receiver import receiving
from vllm.poc.cli.recording import DEFAULT_K_DIM, Answers, Challenge
from vllm.poc.cli.report import CommandError, Report, progress, tell
from vllm.poc.cli.rounds import Round
from vllm.poc.cli.signals import on_signals

_LOOPBACK = URL("http://127.0.0.1")


def _address(url: URL) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(url.host or "")
    except ValueError:
        return ipaddress.ip_address("127.0.0.1") if url.host == "localhost" else None


def _check_callbacks(args: Namespace) -> None:
    if args.no_round or args.callback_url:
        return
    if args.listen is None:
        server = _address(args.url)
        if not (server and (server.is_loopback or server.is_unspecified)):
            raise CommandError(
                f"a server on {args.url.host} cannot call back to this machine's "
                "loopback; give --listen with an address that it reaches, or --no-round"
            )
    elif (own := _address(args.listen)) and own.is_unspecified:
        raise CommandError(f"--listen {own} needs --callback-url")


class Miner:
    def __init__(self, args: Namespace, client: Client, challenge: Challenge) -> None:
        self._args = args
        self._client = client
        self._challenge = challenge
        self.interrupted = asyncio.Event()
        self.answers: Answers = {}
        self.nonces_per_minute = 0.0
        self.weights: dict[str, Any] = {}
        """The server's `weight_version`, if its weights are perturbed."""

    async def _run(
        self, mine: Callable[[Callable[[int], None]], Coroutine[Any, Any, None]]
    ) -> None:
        """Show `mine`'s progress, until it ends, time is up or a signal comes."""
        count, duration, start = self._args.count, self._args.duration, time.monotonic()
        by_time = duration is not None and count is None
        shape = "{l_bar}{bar}| " if count or duration else "{desc}: "
        with progress(
            "mining",
            duration if by_time else count,
            bar_format=shape + "{elapsed}{postfix}",
        ) as bar:

            def show(num_mined: int) -> None:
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
        listen = args.listen or _LOOPBACK
        decode = self._challenge.decode
        async with receiving(self.answers, decode, listen, args.callback_url) as url:
            body = work(self._challenge, args.batch_size) | {
                "node_id": args.node_id,
                "node_count": args.node_count,
                "url": str(url),
            }
            round_ = Round(self._client, body, self.answers)

            async def mine(show: Callable[[int], None]) -> None:
                def on_progress() -> None:
                    self.nonces_per_minute = 60 * round_.nonces_per_second
                    show(round_.num_mined)

                await round_.watch(args.count, on_progress)

            try:
                await round_.start()
                await self._run(mine)
            except BaseException:
                try:
                    await round_.finish()
                except CommandError as second:  # This must not hide the first error.
                    tell("error", str(second))
                raise
            await round_.finish()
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


def _save(args: Namespace, challenge: Challenge, miner: Miner, source: str) -> Report:
    kept = {n: miner.answers[n] for n in sorted(miner.answers)[: args.count]}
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
        "dist_threshold": args.dist_threshold,
        "additional_args": [],
        "source": source,
        "generated_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "encoding": artifacts.encoding(k_dim),
    }
    header |= challenge.stated()
    if challenge.decode:
        header |= {"decode": True, "scheme": "decode"}
    writing.write(args.output, header | miner.weights, kept, challenge.decode)
    fields = {
        "output": str(args.output),
        **challenge.stated(),
        **miner.weights,
        "n_artifacts": len(kept),
        "nonces_per_minute": miner.nonces_per_minute,
        "interrupted": miner.interrupted.is_set(),
    }
    rows = [
        ("challenge", str(challenge)),
        *((key, str(value)) for key, value in miner.weights.items()),
        ("rate", f"{miner.nonces_per_minute:,.0f} nonces a minute"),
        ("saved", f"{len(kept):,} artifacts to {args.output}"),
    ]
    return Report(fields, rows)


async def _mine(args: Namespace) -> Report:
    async with connect(args.url, args.api_key) as client:
        source = f"vllm poc mine, on vLLM {await client.version()}"
        challenge = await client.with_model(Challenge.of(args))
        args.dist_threshold = verdicts.stat_test(args, (), challenge).dist_threshold
        if client.is_manager and not args.no_round:
            # A node manager would start the round on every replica, and its status does
            # not say whose round is running.
            tell("note", f"{client.name} is a node manager, so jobs do the mining")
            args.no_round = True
        miner = Miner(args, client, challenge)
        # Catch signals until the file is written, so a second Ctrl-C loses nothing.
        with on_signals(miner.interrupted.set):
            try:
                await (miner.with_jobs() if args.no_round else miner.with_round())
            except BaseException:
                if miner.answers:
                    count = _save(args, challenge, miner, source).fields["n_artifacts"]
                    tell("note", f"saved {count:,} artifacts to {args.output}")
                raise
            if not miner.answers:
                raise CommandError("no nonce was finished, so nothing is saved")
            return _save(args, challenge, miner, source)


def run(args: Namespace) -> Report:
    _check_callbacks(args)
    writing.check_writable(args.output)
    return asyncio.run(_mine(args))
