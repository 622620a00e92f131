"""Check the Triton kernels on a GPU, and time PoC's: `python benchmarks/gpu_check.py`.

It needs only torch, numpy and triton, and exits with 1 if any check fails.
`make gpu-check` runs the same checks, and the engine's too.
"""

import os
import sys
import types
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

# Take our packages from this checkout, whether or not a vLLM is installed.
ROOT = Path(__file__).resolve().parent.parent
if __name__ == "__main__":
    sys.path[0] = str(ROOT)
    sys.modules["vllm"] = types.ModuleType("vllm")
    sys.modules["vllm"].__path__ = [str(ROOT / "vllm")]

from benchmarks.kernels import KernelBenchmark  # noqa: E402
from vllm.perturb import kernels as perturb  # noqa: E402
from vllm.perturb.kernels import blocks, segments, sign_twins, signs  # noqa: E402
from vllm.perturb.kernels import twins as perturb_twins  # noqa: E402
from vllm.poc.chain import load_codebook  # noqa: E402
from vllm.poc.gpu_random import direction, mix, pick  # noqa: E402
from vllm.poc.kernels import Kernels, twins  # noqa: E402
from vllm.poc.spans import input_spans  # noqa: E402
from vllm.replay import kernels as noise  # noqa: E402
from vllm.replay.kernels import twins as noise_twins  # noqa: E402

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
        terms = blocks.Noise([(2**64 - 1, 0.5), (7, -0.01)], base.device)
        kernel(out, base, blocks.Layout(base, [block], scales), terms)
        return out.cpu().view(torch.uint8)

    for dtype in blocks.DTYPES:
        base = torch.randn(rows, 1001).to(dtype)
        ours = noisy(perturb.Kernel.for_device(device), base.to(device))
        same = ours.equal(noisy(perturb_twins.perturb, base))
        yield f"weight noise {rows} x 1001 {dtype}: bit for bit", same


def check_signs(device: torch.device) -> Checks:
    keys = torch.tensor([[-1, 0], [42, 63], [7, 1]])
    kernels, name = signs.SignKernels.for_device(device), blocks.name_key("weight")
    ours = kernels.signs(keys.to(device), name, 1, 77, 3072).cpu()
    yield (
        "low-rank signs: bit for bit",
        ours.equal(sign_twins.signs(keys, name, 1, 77, 3072)),
    )


def check_members(device: torch.device, width: int) -> Checks:
    """A fused layer's two segments, of three experts. The third token is the base's."""
    name = blocks.name_key("weight")
    layers = [
        [
            segments.Segment(name + expert, 0, 0, width, 5, 0, width + 1, 300),
            segments.Segment(
                name - expert, 1, 3, width - 3, 0, width + 1, width - 1, 0
            ),
        ]
        for expert in range(3)
    ]
    table = segments.segment_table(layers, 2 * width, width)
    members = [(2**64 - 1, 0.02), (7, -0.02), (0, 0.0), (7, 0.01)]
    experts = torch.tensor([[0, 2], [1, -1], [0, 1], [2, 1]])
    # Rows of the input and the output, the rank, and each token's experts and gates.
    kinds: dict[str, tuple[int, int, int, list[torch.Tensor]]] = {
        "a dense layer": (4, 4, 1, []),
        "experts' first product": (4, 8, 3, [experts]),
        "experts' second product": (8, 8, 1, [experts, torch.rand(4, 2)]),
    }
    for kind, (num_in, num_out, rank, routing) in kinds.items():
        tokens = torch.tensor([signs.token_row(*member, rank) for member in members])
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(num_in, width).to(dtype)
            twin = torch.randn(num_out, 2 * width).to(dtype)
            ours, *inputs = (t.to(device, copy=True) for t in (twin, x, table, tokens))
            signs.SignKernels.for_device(device).add_members(
                ours,
                inputs[0],
                inputs[1],
                inputs[2],
                rank,
                *(t.to(device) for t in routing),
            )
            sign_twins.add_members(twin, x, table, tokens, rank, *routing)
            # The order of a sum is free, so the last place may differ.
            close = torch.allclose(ours.cpu(), twin, torch.finfo(dtype).eps, 3e-5)
            yield f"members in {kind}, {dtype}: the twin's, to rounding", close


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


def check_draws(device: torch.device, vocab_size: int) -> Checks:
    """The last request is greedy."""
    requests = noise_twins.Requests(
        torch.tensor([0, 2**63 - 1, 7]),
        torch.tensor([0.7, 1, 0]),
        torch.tensor([3, 1, 9], dtype=torch.int32),
    )
    rows = torch.arange(12) % 3, torch.randint(9, 70_000, (12,))
    there = noise_twins.Requests(*(each.to(device) for each in requests))
    for dtype in (torch.float32, torch.bfloat16):
        logits = torch.randn(12, vocab_size).to(dtype)
        inputs = (each.to(device) for each in (logits, *rows))
        ours = noise.for_device(device).draw(*inputs, there).cpu()
        same = ours.equal(noise_twins.draw(logits, *rows, requests))
        yield f"12 tokens drawn from {vocab_size} {dtype} logits: the twin's", same


def check_exponentials(device: torch.device) -> Checks:
    """The network's noise is defined as what torch draws with a thread per token."""
    card = torch.cuda.get_device_properties(device)
    threads = card.multi_processor_count * card.max_threads_per_multi_processor
    size = min(200_064, threads)
    steps, tokens = (torch.arange(count, device=device) for count in (64, size))
    for seed in (0, 42, 2**63 - 1):
        generator = torch.Generator(device).manual_seed(seed)
        theirs = torch.empty(len(steps), size, device=device)
        for row in theirs:
            row.exponential_(generator=generator)
        seeds = torch.tensor(seed, device=device)
        ours = noise.for_device(device).exponentials(seeds, steps[:, None], tokens)
        # torch's logarithm is approximate, by about 2**-21 near 1.
        error = float(((ours - theirs).abs() / (1 + theirs)).max())
        name = f"the sampler's noise for seed {seed}, against torch's exponential_"
        yield f"{name}: largest error {error:.1e}", error <= 1e-6


def every_check(device: torch.device, shrink: int = 1) -> dict[str, Checks]:
    """`shrink` divides the sizes, for Triton's interpreter."""
    torch.manual_seed(0)
    kernels, rows = Kernels.for_device(device), 512 // shrink
    checks = {
        "inputs": check_inputs(kernels, device, 1024 * 4096 // shrink + 1),
        "reflection": check_reflection(kernels, device, rows),
        "decode inputs": check_decode_inputs(kernels, device, rows),
        "a step": check_step(kernels, device, rows),
        "weight noise": check_weight_noise(device, rows),
        "signs": check_signs(device),
        "members": check_members(device, 3072 // shrink),
        "sampling": check_draws(device, 200_064 // shrink),
    }
    if device.type == "cuda":
        checks["pick"] = check_pick(device)
        checks["exponential_"] = check_exponentials(device)
    return checks


def main() -> None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        sys.exit("No CUDA GPU. TRITON_INTERPRET=1 tries this script at small sizes.")
    device, shrink = (
        (torch.device("cpu"), 256) if interpreted else (torch.device("cuda"), 1)
    )
    print("Triton's interpreter" if interpreted else torch.cuda.get_device_name())
    checks = [*chain.from_iterable(every_check(device, shrink).values())]
    if interpreted:
        print("skip  the pick's order and exponential_, which only CUDA gives")
    for name, passed in checks:
        print("ok   " if passed else "FAIL ", name)
    KernelBenchmark(device, shrink).run()
    sys.exit(not all(passed for _, passed in checks))


if __name__ == "__main__":
    main()
