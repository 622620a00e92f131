"""The self-test's checks of what pays: a round with its callbacks, on every card.

Jobs cannot show that a round starts, that its full steps are right, or that its
artifacts leave the server.
"""

import math
import random
from argparse import Namespace
from collections.abc import Sequence

import torch

from vllm.fork.commands.client import Reply
from vllm.fork.commands.report import CommandError
from vllm.gonka.models import SAMPLE_SIZE
from vllm.poc.cli import receiver, rounds
from vllm.poc.cli.checks import Check
from vllm.poc.cli.client import PocClient, work
from vllm.poc.cli.recording import Answers, Challenge
from vllm.poc.validation import StatTest

_CHATS_METRIC = "vllm:request_success_total"


def _parallel_size(launch: Reply | None, *kinds: str) -> int:
    settings = launch["settings"] if launch else {}
    return math.prod(settings.get(f"{kind}_parallel_size") or 1 for kind in kinds)


def _is_direct(client: PocClient, launch: Reply | None) -> bool:
    """Whether no proxy or port mapping, which could hide replicas, stands between."""
    is_same_port = launch and launch["settings"].get("port") == client.url.port
    return bool(is_same_port) and receiver.is_local(client.url)


async def is_in_service(client: PocClient) -> bool:
    """Then a round would abort chat, and could keep the network's own round out."""
    launch = await client.launch()
    aborts_chat = launch is None or rounds.aborts_chat(launch)
    return aborts_chat and await client.metric(_CHATS_METRIC) > 0


async def obstacle(args: Namespace, client: PocClient) -> str | None:
    """Why no round is to be run on this server."""
    if args.no_round or not (args.round or args.reference):
        return "it was not asked for"
    if client.is_manager:
        # Its status does not say whose round is running, so ours could not be ended.
        return "this is a node manager; give its replicas' own ports"
    if args.round:
        receiver.check_reachable(client.url, args.listen, args.callback_url)
        return None
    if not ((launch := await client.launch()) and _is_direct(client, launch)):
        return "the server may be behind a proxy; --round runs one all the same"
    if await is_in_service(client):
        return "the server has answered chat, which a round aborts; --round allows that"
    return None


async def check(
    args: Namespace, client: PocClient, challenge: Challenge, test: StatTest
) -> Check:
    delivered: Answers = {}
    count = args.count * _parallel_size(await client.launch(), "data")
    try:
        body, where = work(challenge, None), (args.listen, args.callback_url)
        async with rounds.running(client, body, delivered, *where) as round_:
            await round_.watch(count, on_progress=lambda: None)
    except CommandError as error:
        # The fault may as well be in how this command listens.
        return Check(None, str(error))
    sample = random.Random(0).sample(
        sorted(delivered), min(len(delivered), SAMPLE_SIZE)
    )
    reply = await client.validate(challenge, {n: delivered[n] for n in sample}, test)
    n_wrong = reply["n_mismatch"] + len(reply["excluded_nonces"])
    return Check(
        n_wrong <= test.p_mismatch * len(sample),
        f"{len(delivered):,} artifacts came by callback, and {n_wrong} of "
        f"{len(sample)} are beyond {test.dist_threshold:g}",
    )


async def cards(clients: Sequence[PocClient]) -> Check | None:
    """No verdict while this machine has the cards for a replica that was not checked.

    None if the servers are not known to run on this machine's cards.
    """
    sizes = []
    for client in clients:
        launch = await client.launch()
        if not (launch and launch["device"] != "cpu" and _is_direct(client, launch)):
            return None
        sizes.append(_parallel_size(launch, "tensor", "pipeline", "data"))
    num_cards = torch.cuda.device_count()
    if num_cards - sum(sizes) < min(sizes):
        return Check(True, f"the servers use {sum(sizes)}, and {num_cards} are visible")
    return Check(
        None,
        f"only {sum(sizes)} of {num_cards} were checked; name the other servers with "
        "--replicas, or hide cards that will not mine with CUDA_VISIBLE_DEVICES",
    )
