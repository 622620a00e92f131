"""Check the Triton kernels on a GPU, and time PoC's: `python benchmarks/gpu_check.py`.

It needs only torch, numpy and triton, and exits with 1 if any check fails. The SM120
kernels have a script of their own.
"""

import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import torch

# Take our packages from this checkout, whether or not a vLLM is installed.
ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)
sys.modules["vllm"] = types.ModuleType("vllm")
sys.modules["vllm"].__path__ = [str(ROOT / "vllm")]

from benchmarks.kernels import KernelBenchmark  # noqa: E402
from vllm.perturb import kernels as perturb  # noqa: E402
from vllm.perturb.kernels import blocks  # noqa: E402
from vllm.perturb.kernels import twins as perturb_twins  # noqa: E402
from vllm.poc.chain import load_codebook  # noqa: E402
from vllm.poc.gpu_random import direction, mix, pick  # noqa: E402
from vllm.poc.kernels import Kernels, twins  # noqa: E402
from vllm.poc.spans import input_spans  # noqa: E402

Checks = Iterator[tuple[str, bool]]
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_inputs(kernels: Kernels, device: torch.device, size: int) -> Checks:
    """The twins run on the host, which does not depend on the GPU at hand."""
    for seeds in ([2**32 - 1], list(range(8))):
        for begin, end in [(0, size), (size // 3, size - 5)]:
            name = f"inputs [{begin}, {end}) from {len(seeds)} seeds"
            spans = input_spans(seeds, size, begin, end)
            twin = torch.empty(end - begin)
            twins.fill_normal(twin, spans)
            outs = [
                torch.zeros_like(twin, dtype=dtype, device=device) for dtype in DTYPES
            ]
            for out in outs:
                kernels.fill_normal(out, spans)
            error = float((outs[0].cpu() - twin).abs().max())
            yield f"{name}: largest error {error:.1e}", error <= 2e-6
            yield (
                f"{name}: 16-bit casts",
                all(o.equal(outs[0].to(o.dtype)) for o in outs),
            )


def check_decode_inputs(kernels: Kernels, device: torch.device, count: int) -> Checks:
    rows, seeds = torch.randperm(count), torch.randint(2**32, (count,))
    twin, ours = torch.zeros(count, 3072), torch.zeros(count, 3072, device=device)
    twins.fill_rows(twin, rows, seeds)
    kernels.fill_rows(ours, rows.to(device), seeds.to(device))
    error = float((ours.cpu() - twin).abs().max())
    yield f"{count} decode inputs: largest error {error:.1e}", error <= 2e-6


def _run_step(kernels: Kernels, device: torch.device, count: int) -> list[torch.Tensor]:
    """Each of a step's kernels at MiniMax's sizes, on fixed inputs."""
    rng = torch.Generator().manual_seed(count)
    slots = torch.arange(count)
    steps, points = torch.randint(16, (2, count), generator=rng)
    seeds = torch.randint(2**32, (count, 66), generator=rng).to(device)
    hidden = torch.randn(count, 3072, generator=rng).bfloat16().to(device)
    fed = torch.stack([slots, steps, steps], 1).int().to(device)
    scored = torch.stack([slots, slots, steps, points.flip(0)], 1).int().to(device)
    points = points.int().to(device)
    embeddings, ids = torch.zeros(count, 3072, device=device), torch.zeros_like(points)
    routes, margins = torch.zeros_like(seeds[:, :62]), embeddings[:, :16].clone()
    kernels.feed(embeddings, ids, routes, fed, points, seeds, 200_064)
    logits = kernels.route(hidden[:, :256], routes[:, 1], 256, 8)
    vectors = kernels.project(hidden, seeds[:, :12])
    kernels.score(margins, hidden, scored, points, seeds, load_codebook().to(device))
    return [x.cpu() for x in (embeddings, ids, routes, logits, vectors, margins)]


def check_step(kernels: Kernels, device: torch.device, count: int) -> Checks:
    names = "embeddings", "token ids", "routes", "logits", "vectors", "margins"
    ours = _run_step(kernels, device, count)
    expected = _run_step(Kernels(twins, "twins"), torch.device("cpu"), count)
    for name, mine, twin in zip(names, ours, expected, strict=True):
        error = float((mine.double() - twin.double()).abs().max())
        yield f"a step's {name}, {count} rows: largest error {error:.1e}", error <= 1e-5


def check_weight_noise(device: torch.device, rows: int) -> Checks:
    block = blocks.Block(rows, 1001, 0, 1001, 1, blocks.name_key("weight"), 3, 2002)
    block = block._replace(col_shift=7)
    scales = torch.rand(8) + 0.1

    def noisy(kernel: perturb.Backend, base: torch.Tensor) -> torch.Tensor:
        out = base.clone()
        noise = blocks.Noise([(2**64 - 1, 0.5), (7, -0.01)], base.device)
        kernel(out, base, blocks.Plan(base, [block], scales), noise)
        return out.cpu().view(torch.uint8)

    for dtype in blocks.DTYPES:
        base = torch.randn(rows, 1001).to(dtype)
        ours = noisy(perturb.Kernel.for_device(device), base.to(device))
        same = ours.equal(noisy(perturb_twins.perturb, base))
        yield f"weight noise {rows} x 1001 {dtype}: bit for bit", same


def check_reflection(kernels: Kernels, device: torch.device, rows: int) -> Checks:
    for width in (261, 576, 3072, 4096, 7168):
        for dtype in DTYPES:
            x = (torch.randn(rows, width) * torch.randn(width).exp()).to(dtype)
            v = direction(torch.tensor(width), width).to(dtype)
            twin = torch.empty_like(x)
            twins.reflect(twin, x, v)
            ours = kernels.reflect(x.to(device), v.to(device)).cpu()
            yield f"reflection {rows} x {width} {dtype}: bit for bit", ours.equal(twin)


def check_pick(device: torch.device) -> Checks:
    for width in (576, 1024, 3072, 4096, 7168):
        seeds = torch.randint(2**32, (64,), device=device)
        scores = mix(torch.arange(width, device=device), seeds[:, None])
        for k in (12, 256):
            ours = pick(seeds, width, k)
            batched = scores.topk(k, largest=False, sorted=False).indices
            alone = torch.stack(
                [(-row).topk(k, sorted=False).indices for row in scores]
            )
            name = f"pick {k} of {width}: the order of topk(sorted=False)"
            yield name, ours.equal(batched) and ours.equal(alone)


def main() -> None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        sys.exit("No CUDA GPU. TRITON_INTERPRET=1 tries this script at small sizes.")
    device, shrink = (
        (torch.device("cpu"), 256) if interpreted else (torch.device("cuda"), 1)
    )
    print("Triton's interpreter" if interpreted else torch.cuda.get_device_name())
    torch.manual_seed(0)
    kernels = Kernels.for_device(device)
    checks = [
        *check_inputs(kernels, device, 1024 * 4096 // shrink + 1),
        *check_reflection(kernels, device, 512 // shrink),
        *check_decode_inputs(kernels, device, 512 // shrink),
        *check_step(kernels, device, 512 // shrink),
        *check_weight_noise(device, 512 // shrink),
    ]
    if interpreted:
        print("skip  the pick's order, which only CUDA's topk gives")
    else:
        checks += check_pick(device)
    for name, passed in checks:
        print("ok   " if passed else "FAIL ", name)
    KernelBenchmark(device, shrink).run()
    sys.exit(not all(passed for _, passed in checks))


if __name__ == "__main__":
    main()
