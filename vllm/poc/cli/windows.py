"""Count a round's paid nonces: the artifacts that arrive before its window closes."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from yarl import URL

from vllm.fork.commands.report import progress
from vllm.poc.cli import rounds
from vllm.poc.cli.client import PocClient, work
from vllm.poc.cli.recording import Answers, Challenge

LEAST_EARLY_SHARE = 1 / 6
"""The network wants half of the usual share, which is a third for a steady miner."""
_SHORTEST_JUDGED_SECONDS = 60


@dataclass(frozen=True)
class Payout:
    """What a round earned in a window of `seconds`."""

    seconds: float
    paid: Answers
    num_early: int
    """Those that arrived in its first third."""

    @property
    def early_share(self) -> float:
        return self.num_early / max(len(self.paid), 1)

    @property
    def is_late(self) -> bool:
        """In a short window, the share says more about its start than of the host."""
        is_judged = self.seconds >= _SHORTEST_JUDGED_SECONDS
        return is_judged and self.early_share < LEAST_EARLY_SHARE

    def __str__(self) -> str:
        return (
            f"{len(self.paid):,} in {self.seconds:g} s, with an early share of "
            f"{self.early_share:.2f}"
        )


async def measure(
    client: PocClient,
    challenge: Challenge,
    seconds: float,
    listen: URL | None = None,
    seen_as: URL | None = None,
) -> Payout:
    received: Answers = {}
    body, clock = work(challenge, None), asyncio.get_running_loop().time
    shape = "{l_bar}{bar}| {elapsed}{postfix}"
    async with rounds.running(client, body, received, listen, seen_as) as round_:
        round_.awaits_the_rest = False
        start = clock()

        def show() -> None:
            bar.n = min(clock() - start, seconds)
            bar.set_postfix_str(f"{len(received):,} paid")

        async def until(share: float) -> Answers:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(start + share * seconds):
                    await round_.watch(None, show)
            return dict(received)

        with progress("mining", seconds, bar_format=shape) as bar:
            num_early = len(await until(1 / 3))
            return Payout(seconds, await until(1), num_early)
