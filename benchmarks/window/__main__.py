"""The nonces that a round gets paid for."""

import argparse
from importlib import import_module

parser = argparse.ArgumentParser("python -m benchmarks.window", description=__doc__)
names = parser.add_subparsers(dest="name", required=True)

simulated = names.add_parser("simulated", help="the network's setups, with no GPU")
simulated.add_argument("--only", default="", help="part of a setup's name")
simulated.add_argument("--scale", type=int, default=8, help="nonces for each request")
simulated.add_argument("--quick", action="store_true", help="vary nothing")
simulated.add_argument("--hours", type=float, help="one round, against whole waves")

served = names.add_parser("served", help="a real server, with a short window")
served.add_argument("scheme", choices=["prefill", "decode"])
served.add_argument("--window", type=float, default=10, help="seconds")
served.add_argument("--rounds", type=int, default=12)

args = parser.parse_args()
import_module(f"{__package__}.{args.name}").main(args)
