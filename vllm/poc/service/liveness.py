"""Notice that a process of the engine is gone or frozen, and with it every step.

The other ranks would wait for it for minutes, while `/health` said 200. The length of a
step cannot show this, as a live one may take as long. So each worker has a beacon (see
`engine/beacon.py`), which answers for as long as its process runs.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import psutil
import zmq

from vllm.logger import init_logger

logger = init_logger(__name__)

TICK_SECONDS = 1.0
# A beacon is dropped after the first count, and the engine is given up after the second
# more. The network's node manager should learn of it within 30 s.
_TICKS_TO_DROP, _TICKS_TO_GIVE_UP = 5, 15


def _connect(address: str) -> zmq.Socket:
    """The socket can be written to only while the beacon answers."""
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.PUSH)
    socket.immediate, socket.ipv6, socket.linger = True, "[" in address, 0
    socket.heartbeat_ivl = int(1000 * TICK_SECONDS)
    socket.heartbeat_timeout = int(1000 * TICK_SECONDS * _TICKS_TO_DROP)
    socket.connect(address)
    return socket


def _is_frozen(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


async def until_lost(beacons: Sequence[str]) -> str:
    """Returns the name of the first process that has stopped answering."""
    # An engine core has no beacon. vLLM notices if one exits, but not if it freezes.
    children = psutil.Process().children()
    with ExitStack() as stack:
        sockets = {
            f"rank {rank}": stack.enter_context(_connect(address))
            for rank, address in enumerate(beacons)
        }
        # A firewall may hide a beacon from the start, which says nothing of its rank.
        unseen = set(sockets)
        silences: Counter[str] = Counter()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            silent = {name for name, s in sockets.items() if not s.poll(0, zmq.POLLOUT)}
            unseen &= silent
            silent.update(f"process {p.pid}" for p in children if _is_frozen(p))
            silences = Counter({name: silences[name] + 1 for name in sorted(silent)})
            for name, num_ticks in silences.items():
                if num_ticks == _TICKS_TO_GIVE_UP:
                    if name not in unseen:
                        return name
                    logger.warning("PoC cannot reach %s, and so cannot watch it", name)
