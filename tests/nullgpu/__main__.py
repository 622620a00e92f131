"""Serve one of the network's models on the null GPU, until it is interrupted."""

import argparse
from contextlib import suppress

from tests.nullgpu.models import MODELS
from tests.nullgpu.server import NullServer

parser = argparse.ArgumentParser("python -m tests.nullgpu", description=__doc__)
parser.add_argument("--devices", type=int, default=1, help="how many GPUs to show")
parser.add_argument("model", choices=MODELS)
parser.add_argument("flags", nargs=argparse.REMAINDER, help="more flags for vLLM")
args = parser.parse_args()

server = NullServer(MODELS[args.model], *args.flags, num_devices=args.devices)
print(f"The log is {server.log_path}, and the card reports to {server.card.folder}")
with server, suppress(KeyboardInterrupt):
    print(f"{server.model} is up at {server.url}")
    server.process.wait()
