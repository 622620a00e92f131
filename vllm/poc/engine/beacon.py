"""A socket by which the API server sees that a worker's process is alive.

Nothing is sent over it. ZeroMQ's own thread answers heartbeats without the GIL, so the
socket answers during a step of any length, and stops if its process or node does.
"""

import zmq

from vllm.utils.network_utils import (
    get_ip,
    get_open_zmq_ipc_path,
    is_valid_ipv6_address,
)


class Beacon:
    def __init__(self, across_nodes: bool) -> None:
        self.socket = zmq.SyncSocket(zmq.Context.instance(), zmq.PULL)
        self.socket.rcvhwm, self.socket.maxmsgsize = 1, 256
        if not across_nodes:
            self.socket.bind(get_open_zmq_ipc_path())
        elif is_valid_ipv6_address(host := get_ip()):
            self.socket.ipv6 = True
            self.socket.bind(f"tcp://[{host}]:*")
        else:
            self.socket.bind(f"tcp://{host}:*")
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
