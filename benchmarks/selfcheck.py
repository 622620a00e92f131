"""The self-check's false alarms and its cost: `python -m benchmarks.selfcheck`.

Run `steps` in `.venv-cuda`, which `make gpu-rehearsal` installs.
"""

import argparse
import re
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import interleave, ratios, report_mean
from tests.support import restart, tiny_models
from tests.support.data import SMOLLM2
from tests.support.receiver import Receiver, wait_until
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, SMALL, Server
from vllm.replay.service.selfcheck import SIZES

_CHECKS = "vllm:poc_self_checks_total"
_SCHEMES = {"prefill": {}, "decode": {"decode": True, "max_tokens": 4}}
_CUDA_CLASSES = {
    "deepseek_v4": ["--tokenizer-mode=hf"],
    "glm5": ["--language-model-only", "--block-size=256"],
}
# MiniMax-M2.7 on four H100s, fitted to the network's published rates.
_LAYERS, _TOKENS_PER_SECOND, _SECONDS_PER_STEP = 62, 40_000, 0.021


def _tiny_server(family: str, folder: str) -> Server:
    model = tiny_models.save(family, Path(folder, family))
    flags = [*SMALL, "--enable-poc", "--dtype=bfloat16", "--poc-step-tokens=128"]
    flags += ["--kv-cache-memory-bytes=512M", "--max-num-seqs=16", restart.FLAG]
    flags.append("--self-check=on")
    env = INSPECTED | ONE_PROCESS
    if family not in _CUDA_CLASSES:
        return Server(model, *flags, "--no-enforce-eager", env=env)
    command = ["python", "-m", "tests.support.cuda_models.serve", "serve", model]
    command += [*flags, *_CUDA_CLASSES[family]]
    return Server(model, command=command, env=env | INTERPRETED)


def _round(server: Server, num_nonces: int, **fields: object) -> None:
    with Receiver() as receiver, server.mining(url=receiver.url, **fields):
        wait_until(lambda: server.num_mined() >= num_nonces, 600)


def _checked_round(server: Server, num_nonces: int, **fields: object) -> None:
    before = server.metric(_CHECKS, subject="round")
    _round(server, num_nonces, **fields)
    wait_until(lambda: server.metric(_CHECKS, subject="round") > before, 600)


def alarms(args: argparse.Namespace) -> None:
    """Every check has block hashes of its own, and so other inputs and reflections."""
    for family in args.families:
        with (
            tempfile.TemporaryDirectory() as folder,
            _tiny_server(family, folder) as server,
        ):
            for index in range(args.rounds):
                server.ok("/start")
                if index % 4 == 0:
                    for fields in _SCHEMES.values():
                        _checked_round(server, 8, block_hash=f"b{index}", **fields)
            for subject in "paths", "round":
                count = partial(server.metric, _CHECKS, subject=subject)
                print(
                    f"{family}, checks of {subject}: {count(outcome='passed'):.0f} "
                    f"passed, {count(outcome='failed'):.0f} failed"
                )
            far = re.findall(r"(\d+) of (\d+) nonces beyond ([\d.e-]+\d)", server.log)
            limits = sorted(float(limit) for *_, limit in far)
            print(
                f"  {sum(int(each[0]) for each in far)} far gaps among "
                f"{sum(int(each[1]) for each in far)} nonces, "
                f"at limits from {limits[0]} to {limits[-1]}",
                flush=True,
            )


def cost(args: argparse.Namespace) -> None:
    """With default flags, but for the memory that two servers can share."""

    def server(check: str) -> Server:
        command = ["vllm", "serve", args.model, "--enable-poc", "--enable-replay"]
        command += [f"--self-check={check}", "--kv-cache-memory-bytes=2G"]
        return Server(args.model, command=command)

    # The first start fills the compiler's cache, so that the second is a warm one.
    with server("off") as without:
        start = time.monotonic()
        with server("on") as checked:
            total = time.monotonic() - start
            lines = re.findall(r"\w+ self-check, ([\d.]+) s: (.*)", checked.log)
            for seconds, verdict in lines:
                print(f"  {seconds} s: {verdict}")
            added = sum(float(seconds) for seconds, _ in lines)
            print(f"It adds {added / (total - added):.1%} to a start of {total:.0f} s")
            for scheme, fields in _SCHEMES.items():
                _checked_round(checked, 4, **fields)
                artifacts = checked.generate(range(4), **fields)
                verdict = checked.validate(artifacts, **fields)
                print(
                    f"A {scheme} round and its validation ran on "
                    f"{checked.path(scheme)}, with {verdict['n_mismatch']} mismatches"
                )
            _compare(args, {"on": checked, "off": without})


def _compare(args: argparse.Namespace, servers: dict[str, Server]) -> None:
    artifacts = servers["on"].generate(range(4))
    votes = {name: partial(s.validate, artifacts) for name, s in servers.items()}
    # A worker spins for a second after its last step.
    seconds = interleave(votes, args.rounds, rest=1.2)
    report_mean("an honest vote, on / off", ratios(seconds["off"], seconds["on"]), "1")

    rates: dict[str, list[float]] = {name: [] for name in servers}
    for index in range(args.rounds):
        for name in servers if index % 2 else reversed(servers):
            server = servers[name]
            num_checks = server.metric(_CHECKS, subject="round")
            time.sleep(1.2)
            with Receiver() as receiver, server.mining(url=receiver.url, batch_size=4):
                start = time.monotonic()
                wait_until(lambda s=server: s.num_mined() >= 8, 600)
                rates[name].append(server.num_mined() / (time.monotonic() - start))
            while (
                name == "on" and server.metric(_CHECKS, subject="round") == num_checks
            ):
                time.sleep(0.2)
    report_mean("a round's rate, on / off", ratios(rates["on"], rates["off"]), "1")


def steps(args: argparse.Namespace) -> None:
    """As the network's preset launches MiniMax on four H100s, but with fewer layers."""
    from tests.nullgpu.models import MINIMAX
    from tests.nullgpu.server import NullServer

    flags = ["--moe-backend=triton", "--attention-backend=FLASH_ATTN", restart.FLAG]
    flags += ["--worker-extension-cls=benchmarks.selfcheck_probe.StepProbe"]
    flags += ["--max-num-seqs=128", "--max-num-batched-tokens=32768"]
    flags += ["-cc.decode_cudagraph_capture_request_sizes=[1,8,128]"]
    flags += ["--gpu-memory-utilization=0.9"]
    model = replace(MINIMAX, config=MINIMAX.config | {"num_hidden_layers": args.layers})
    with NullServer(model, *flags, env=INSPECTED) as server:
        server.rpc("watch_steps")
        server.ok("/start")
        found = server.rpc("steps")["steps"]
    # The replay's check decodes its answers side by side, and then prefills them.
    count, length = SIZES
    found += [["replay", 2 * count, 0, 0]] * length
    found.append(["replay", 2 * count * length, 0, 0])
    by_path = defaultdict(list)
    for path, num_tokens, whole, model_part in found:
        launching = whole + model_part * (_LAYERS / args.layers - 1)
        by_path[path].append((num_tokens, launching))
    totals = np.zeros(2)
    for path, rows in by_path.items():
        tokens, launches = np.array(rows).T
        on_card = _SECONDS_PER_STEP + tokens / _TOKENS_PER_SECOND
        # The null GPU makes a card's copies on the host, which inflates a few steps.
        seconds = [
            np.maximum(on_card, t).sum() for t in (np.median(launches), launches)
        ]
        totals += seconds
        print(
            f"  {path}: {len(rows)} steps, {sum(tokens):.0f} tokens, {seconds[0]:.1f} s"
        )
    print(f"Estimated at {totals[0]:.1f} s; target under 10")
    print(f"With each step's own time to launch, and not the median: {totals[1]:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks = {each.__name__: each for each in (alarms, cost, steps)}
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=28)
    parser.add_argument("--families", nargs="+", default=["minimax_m2", *_CUDA_CLASSES])
    parser.add_argument("--model", default=SMOLLM2["model"], help="for cost")
    parser.add_argument("--layers", type=int, default=4, help="for steps")
    args = parser.parse_args()
    benchmarks[args.name](args)


if __name__ == "__main__":
    main()
