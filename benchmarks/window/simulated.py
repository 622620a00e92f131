"""Paid nonces in the decode scheme, on a simulated clock."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.window.simulation import STEP_TOKENS, Round, Setup, Simulation
from tests.support import tiny_models
from vllm.config import VllmConfig
from vllm.config.poc import PocConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.poc.service.windows import Windows

WINDOW = PocConfig.window
# Blocks come at uneven times, so a window closes up to 2 s from its usual length.
_JITTER = np.linspace(-2, 2, 9)
# The rates are the network's published ones, and the fixed costs are estimated from the
# time to read the weights. MiniMax is given sequences enough to fill its KV cache.
SETUPS = [
    Setup.fitted("MiniMax, 4 x H100", "minimax", 752, 1024, 0.021, 43.2),
    Setup.fitted("MiniMax, 2 x H200", "minimax", 608, 1024, 0.030, 28.5),
    Setup.fitted("MiniMax, 2 x B200", "minimax", 1536, 2048, 0.018, 57.1),
    Setup.fitted("DeepSeek, 4 x H100", "deepseek", 640, 1024, 0.014, 22.5),
    Setup.fitted("GLM, 4 x H200", "glm", 768, 768, 0.020, 19.1),
    Setup.fitted("GLM, a wave of 96 s", "glm", 1952, 2048, 0.020, 1952 / 96),
]


def base_config(model: str) -> VllmConfig:
    """Any model's will do, since none is loaded."""
    return EngineArgs(
        model,
        max_model_len=1024,
        max_num_batched_tokens=STEP_TOKENS,
        skip_tokenizer_init=True,
        enforce_eager=True,
    ).create_engine_config()


def closes_after(window: float) -> tuple[float, ...]:
    """The plan of a server that has seen five windows of about that length."""
    windows = Windows(WINDOW)
    for seconds in window + _JITTER[::2]:
        windows.learn(seconds)
    return windows.closes()


def early_share(mined: Round, window: float) -> float:
    closes = window + _JITTER
    return float((mined.paid(closes / 3) / mined.paid(closes).clip(1)).min())


def ratio(ours: Round, other: Round, closes: np.ndarray) -> float:
    return float(ours.paid(closes).mean() / max(1, other.paid(closes).mean()))


def _show(title: str, ours: Round, network: Round, window: float = WINDOW) -> None:
    print(
        f"  {title:<24}{ratio(ours, network, window + _JITTER):.3f} x the network's, "
        f"early share {early_share(ours, window):.2f}, "
        f"batches to {ours.largest_batch}, {ours.num_preempted} preempted, "
        f"{ours.num_mixed_steps} mixed steps",
        flush=True,
    )


def _one_setup(base: VllmConfig, setup: Setup, args: argparse.Namespace) -> None:
    print(setup.name)
    longest, first = 1.5 * WINDOW, Windows(WINDOW).closes()
    host = Simulation(base, setup, args.scale)
    network = host.network(1.07 * WINDOW)
    _show("the first round", host.ours(WINDOW + 3, first), network)
    ours = host.ours(WINDOW + 3 if args.quick else longest, first)
    _show("a later round", ours, network)
    if args.quick:
        return
    whole = host.whole_waves(longest)
    _show("whole waves, unplanned", whole, network)
    for window in (0.95 * WINDOW, 1.05 * WINDOW):
        mined = host.ours(window + 3, closes_after(window))
        _show(f"a window of {window:.0f} s", mined, network, window)
    # Whole waves pay in steps, so single lengths favour either side by chance.
    for low, high in [(0.5, 0.95), (1.05, 1.5)]:
        closes = WINDOW * np.linspace(low, high, 200)
        worst = min(ratio(ours, whole, close + _JITTER) for close in closes[:-5])
        print(
            f"  a close at {low} to {high} of the estimate: "
            f"{ratio(ours, whole, closes):.3f} x whole waves, and {worst:.3f} at worst"
        )
    for title, factor, is_uneven in [
        ("half the fixed cost", 0.5, False),
        ("twice the fixed cost", 2, False),
        ("uneven steps", 1, True),
    ]:
        varied = replace(setup, fixed=factor * setup.fixed)
        host = Simulation(base, varied, args.scale, is_uneven)
        network = host.network(WINDOW + 3)
        if is_uneven:
            _show("the first, uneven", host.ours(WINDOW + 3, first), network)
        else:
            host.ours(WINDOW / 3, first)
        _show(title, host.ours(WINDOW + 3, first), network)


def _long_round(base: VllmConfig, setup: Setup, args: argparse.Namespace) -> None:
    host, seconds = Simulation(base, setup, args.scale), 3600 * args.hours
    closes = np.linspace(0.9 * seconds, seconds, 200)
    ours = host.ours(seconds, Windows(WINDOW).closes())
    print(f"{setup.name:<22}{ratio(ours, host.whole_waves(seconds), closes):.4f} x")


def main(args: argparse.Namespace) -> None:
    with TemporaryDirectory() as folder:
        base = base_config(tiny_models.save("qwen3", Path(folder, "model")))
    for setup in SETUPS:
        if args.only in setup.name:
            (_long_round if args.hours else _one_setup)(base, setup, args)
