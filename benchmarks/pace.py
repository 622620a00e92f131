"""What PoC costs the host of a GPU, on the null GPU: `python -m benchmarks.pace`.

Run it in `.venv-cuda`, which `make gpu-rehearsal` installs. Kernels do nothing there,
so a time is the host's alone, and is given in CPU seconds.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.timing import ratios, report
from tests.nullgpu.models import MINIMAX
from tests.nullgpu.server import NullServer
from tests.support.server import INSPECTED

PROBE = "--worker-extension-cls=benchmarks.pace_probe.PaceProbe"
_COMPILE_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def server(args: argparse.Namespace, caches: Path, *flags: str) -> NullServer:
    model = replace(MINIMAX, config=MINIMAX.config | {"num_hidden_layers": args.layers})
    env = {name: str(caches / name) for name in _COMPILE_CACHES}
    # DeepGEMM's own compiler would add the same minutes to both sides of each ratio.
    env |= INSPECTED | {"VLLM_USE_DEEP_GEMM": "0"}
    flags += (
        *("--moe-backend=triton", "--attention-backend=FLASH_ATTN", PROBE),
        *("--gpu-memory-utilization=0.9", "--max-num-batched-tokens=32768"),
        f"--max-num-seqs={args.nonces}",
        "--self-check=off",  # `benchmarks.selfcheck` has its cost.
        # The graphs that the profile gives an H100.
        "-cc.prefill_cudagraph_capture_token_sizes=null",
        "-cc.decode_cudagraph_capture_request_sizes=null",
        f"-cc.max_decode_cudagraph_capture_requests={args.nonces}",
    )
    return NullServer(model, *flags, env=env)


def start_cost(title: str, running: NullServer) -> float:
    root = psutil.Process(running.process.pid)
    seconds = sum(sum(p.cpu_times()[:4]) for p in [root, *root.children(True)])
    print(f"  {title:<12}{seconds:6.1f} CPU seconds, {running.rpc('compilations')}")
    return seconds


def steps(args: argparse.Namespace, running: NullServer) -> None:
    count, length = args.nonces, args.max_tokens
    prompts = [[3 + index % 200] * args.seq_len for index in range(count)]
    shape = {"decode": True, "seq_len": args.seq_len, "max_tokens": length}
    shape["batch_size"] = 0
    cases = {
        "mining": lambda: running.generate(range(count), **shape),
        "plain": lambda: running.ok(
            "/v1/completions", running.completion(prompts, length)
        ),
    }
    print(f"A decode step of {count} sequences")
    times: dict[str, list[float]] = {name: [] for name in cases}
    for index in range(args.rounds):
        for name in cases if index % 2 else reversed(list(cases)):
            running.rpc("watch_steps")
            cases[name]()
            figures = running.rpc("step_figures", str(count))
            times[name].append(figures.pop("host_ms"))
            if not index:
                print(f"  {name}: {figures}")
    for name, values in times.items():
        report(f"{name}: engine's CPU time", values, "ms")
    report("mining / plain", ratios(times["mining"], times["plain"]), "x", "1 at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--nonces", type=int, default=1024)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--poc-only", action="store_true", help="skip chat's starts")
    args = parser.parse_args()

    print(f"Starts of MiniMax with {args.layers} layers")
    seconds = {}
    for side in ("PoC",) if args.poc_only else ("chat", "PoC"):
        with tempfile.TemporaryDirectory() as caches:
            for state in ("cold", "warm"):
                flags = ["--no-enable-poc"] if side == "chat" else []
                with server(args, Path(caches), *flags) as running:
                    seconds[side, state] = start_cost(f"{side}, {state}", running)
                    if (side, state) == ("PoC", "warm"):
                        steps(args, running)
    for state, target in () if args.poc_only else (("cold", "2"), ("warm", "1.2")):
        ratio = seconds["PoC", state] / seconds["chat", state]
        print(f"A {state} start with PoC costs {ratio:.2f} of chat's; target {target}")


if __name__ == "__main__":
    main()
