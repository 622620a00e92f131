"""A real server's rounds on a tiny model, with a receiver that closes its window."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from benchmarks.timing import ratios, report, report_mean
from tests.support import tiny_models
from tests.support.receiver import Receiver, wait_until
from tests.support.server import Server
from vllm.config.poc import PocConfig

_WAVE, _BLOCK_SIZE, _LENGTH = 32, 32, 64
_DECODE = {"decode": True, "seq_len": _LENGTH, "max_tokens": _LENGTH, "batch_size": 0}
_FLAGS = [
    "--enable-poc",
    "--self-check=off",
    f"--max-num-seqs={2 * _WAVE}",
    "--max-num-batched-tokens=2048",
    "--poc-step-tokens=2048",
    f"--block-size={_BLOCK_SIZE}",
    f"--num-gpu-blocks-override={1 + _WAVE * 2 * _LENGTH // _BLOCK_SIZE}",
]


def _round(server: Server, window: float) -> tuple[int, float]:
    """The paid nonces, and their early share."""
    num_rounds = server.metric("vllm:poc_rounds_total")
    with Receiver() as receiver:
        with server.mining(url=receiver.url, **_DECODE):
            time.sleep(window)
            receiver.status = 503
            time.sleep(window / 20)
        wait_until(lambda: server.metric("vllm:poc_rounds_total") > num_rounds)
    return len(receiver.artifacts()), server.metric("vllm:poc_round_early_share")


def _networks_way(server: Server, window: float) -> int:
    """Four groups, started at the same parts of the window and refilled as they end."""
    close, size = time.monotonic() + window, _WAVE // 4

    def group(index: int) -> int:
        time.sleep(index * 8 * window / PocConfig.window)
        for num_ended in count(0, size):
            server.generate(range(size), **_DECODE)
            if time.monotonic() > close:
                return num_ended
        raise AssertionError

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(group, range(4)))


def _decode(model: str, args: argparse.Namespace) -> None:
    flags = f"--poc-window={args.window}", "--poc-callback-timeout=0.5"
    with Server(model, *_FLAGS, *flags) as server:
        for _ in range(2):
            start = time.monotonic()
            server.generate(range(_WAVE), **_DECODE)
        report("a whole wave", [time.monotonic() - start], "s")
        ours, theirs, shares = [], [], []
        for _ in range(args.rounds):
            paid, share = _round(server, args.window)
            ours.append(float(paid))
            shares.append(share)
            theirs.append(float(_networks_way(server, args.window)))
        report("paid nonces", ours, "")
        report("in the network's way", theirs, "")
        report_mean("against that", ratios(ours, theirs), "1.06")
        report("early share", shares, "", "0.2")
        report("preemptions", [server.metric("vllm:poc_preemptions_total")], "", "0")


def _prefill(model: str, args: argparse.Namespace) -> None:
    """The mining that a close would find undelivered, at many random moments."""
    rng = random.Random(0)
    for title, flags in [("by default", []), ("at 5 s", ["--poc-callback-interval=5"])]:
        with (
            Server(model, *_FLAGS, *flags) as server,
            Receiver() as receiver,
            server.mining(url=receiver.url, seq_len=_LENGTH),
        ):
            start, backlogs = time.monotonic(), []
            while time.monotonic() < start + args.window:
                time.sleep(rng.uniform(0, 0.2))
                # In this order, a result that comes between the two counts against us.
                delivered = sum(len(post.body["artifacts"]) for post in receiver.posts)
                backlogs.append(server.num_mined() - delivered)
            rate = server.status()["stats"]["nonces_per_second"]
            report(f"undelivered, {title}", [fmean(backlogs) / rate], "s", "0.3")
            report("posts a second", [len(receiver.posts) / args.window], "", "10")


def main(args: argparse.Namespace) -> None:
    with TemporaryDirectory() as folder:
        model = tiny_models.save("qwen3", Path(folder, "model"))
        (_decode if args.scheme == "decode" else _prefill)(model, args)
