"""Each kernel against its twin, at the network's sizes."""

import os

import pytest
import torch

from vllm.perturb import kernels as perturb
from vllm.perturb.kernels import blocks, segments, sign_twins, signs
from vllm.perturb.kernels import twins as perturb_twins
from vllm.poc.chain import load_codebook
from vllm.poc.gpu_random import direction, mix, pick
from vllm.poc.kernels import TWINS, Kernels, twins
from vllm.poc.spans import input_spans
from vllm.replay import kernels as noise
from vllm.replay.kernels import twins as noise_twins

pytestmark = pytest.mark.gpu(case="kernels")

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Triton's interpreter is too slow for the real sizes.
SHRINK = 256 if os.environ.get("TRITON_INTERPRET") == "1" else 1
ROWS = 512 // SHRINK


@pytest.fixture
def device(order):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The twins share the cores with every other case.
    return torch.device("cuda" if order.machine.has_gpu else "cpu")


@pytest.fixture
def kernels(device):
    return Kernels.for_device(device)


def _need_cuda(device):
    if device.type != "cuda":
        pytest.skip("only CUDA gives this")


def test_inputs(kernels, device, found):
    """The twins run on the host, which does not depend on the GPU at hand."""
    size = 1024 * 4096 // SHRINK + 1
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
            found(f"{name}: largest error {error:.1e}", error <= 2e-6)
            found(
                f"{name}: 16-bit casts",
                all(o.equal(outs[0].to(o.dtype)) for o in outs),
            )


def test_decode_inputs(kernels, device, found):
    count = ROWS
    rows, seeds = torch.randperm(count), torch.randint(2**32, (count,))
    twin, ours = torch.zeros(count, 3072), torch.zeros(count, 3072, device=device)
    twins.fill_rows(twin, rows, seeds)
    kernels.fill_rows(ours, rows.to(device), seeds.to(device))
    error = float((ours.cpu() - twin).abs().max())
    found(f"{count} decode inputs: largest error {error:.1e}", error <= 2e-6)


def _run_step(kernels, device, count):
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


def test_a_step(kernels, device, found):
    count = ROWS
    names = "embeddings", "token ids", "routes", "logits", "vectors", "margins"
    ours = _run_step(kernels, device, count)
    expected = _run_step(Kernels(twins, "twins"), torch.device("cpu"), count)
    for name, mine, twin in zip(names, ours, expected, strict=True):
        error = float((mine.double() - twin.double()).abs().max())
        found(
            f"a step's {name}, {count} rows: largest error {error:.1e}", error <= 1e-5
        )


def test_weight_noise(device, found):
    rows = ROWS
    block = blocks.Block(rows, 1001, 0, 1001, 1, blocks.name_key("weight"), 3, 2002)
    block = block._replace(col_shift=7)
    scales = torch.rand(8) + 0.1

    def noisy(kernel, base):
        out = base.clone()
        terms = blocks.Noise([(2**64 - 1, 0.5), (7, -0.01)], base.device)
        kernel(out, base, blocks.Layout(base, [block], scales), terms)
        return out.cpu().view(torch.uint8)

    for dtype in blocks.DTYPES:
        base = torch.randn(rows, 1001).to(dtype)
        ours = noisy(perturb.Kernel.for_device(device), base.to(device))
        same = ours.equal(noisy(perturb_twins.perturb, base))
        found(f"weight noise {rows} x 1001 {dtype}: bit for bit", same)


def test_signs(device, found):
    keys = torch.tensor([[-1, 0], [42, 63], [7, 1]])
    kernels, name = signs.SignKernels.for_device(device), blocks.name_key("weight")
    ours = kernels.signs(keys.to(device), name, 1, 77, 3072).cpu()
    found(
        "low-rank signs: bit for bit",
        ours.equal(sign_twins.signs(keys, name, 1, 77, 3072)),
    )


def test_members(device, found):
    """A fused layer's two segments, of three experts. The third token is the base's."""
    width = 3072 // SHRINK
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
    kinds = {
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
            found(f"members in {kind}, {dtype}: the twin's, to rounding", close)


def test_reflection(kernels, device, found):
    rows = ROWS
    for width in (261, 576, 3072, 4096, 7168):
        for dtype in DTYPES:
            x = (torch.randn(rows, width) * torch.randn(width).exp()).to(dtype)
            v = direction(torch.tensor(width), width).to(dtype)
            twin = torch.empty_like(x)
            twins.reflect(twin, x, v)
            ours = kernels.reflect(x.to(device), v.to(device)).cpu()
            found(f"reflection {rows} x {width} {dtype}: bit for bit", ours.equal(twin))


def test_reflection_and_add(kernels, device, found):
    """Against upstream's own kernel too, which the plain path runs in its place."""
    v = direction(torch.tensor(5), 3072)
    x, residual = (torch.randn(2, ROWS, 3072) * torch.randn(3072).exp()).bfloat16()
    given = x, residual, v, (1 + torch.randn(3072) / 4).bfloat16()
    there = [each.to(device, copy=True) for each in given]
    total, normed = TWINS.reflect_add(*given, 1e-6)
    [alone] = kernels.reflect_add(*there[:3])
    apart = [kernels.reflect(each, there[2]) for each in there[:2]]
    ours = [each.cpu() for each in kernels.reflect_add(*there, 1e-6, in_place=True)]
    same = alone.cpu().equal(total) and ours[0].equal(total)
    found(f"reflection and add, {ROWS} x 3072: bit for bit", same)
    found("their norm: the twin's, to rounding", ours[1].allclose(normed, 2**-7, 1e-5))
    if device.type == "cuda":
        from vllm import _custom_ops

        _custom_ops.fused_add_rms_norm(*apart, there[3], 1e-6)
        found("the add: upstream's, bit for bit", apart[1].cpu().equal(total))
        close = apart[0].cpu().allclose(ours[1], 2**-7, 1e-5)
        found("the norm: upstream's, to rounding", close)


def test_reflection_and_mix(kernels, device, found):
    v = direction(torch.tensor(5), 4096)
    x, streams = (
        torch.randn(ROWS, 4096).bfloat16(),
        torch.randn(ROWS, 4, 4096).bfloat16(),
    )
    given = x, streams, v, torch.rand(ROWS, 4, 1), torch.rand(ROWS, 4, 4)
    mixed = [each.to(device, copy=True) for each in given]
    unmixed = [kernels.reflect(each, mixed[2]) for each in mixed[:2]]
    kernels.reflect_mix(*mixed)
    TWINS.reflect_mix(*given)
    same = mixed[1].cpu().equal(streams)
    found(f"reflection and mix, {ROWS} x 4 x 4096: bit for bit", same)
    if device.type == "cuda":
        from vllm.model_executor.kernels import mhc
        from vllm.utils.import_utils import has_tilelang

        # TileLang is too large for the kit.
        mix = mhc.mhc_post_tilelang if has_tilelang() else mhc.mhc_post_torch
        close = mix(*unmixed, *mixed[3:]).allclose(mixed[1], 2**-7, 1e-5)
        found(f"the mix: that of upstream's {mix.__name__}, to rounding", close)


def test_pick(device, found):
    _need_cuda(device)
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
            found(name, ours.equal(batched) and ours.equal(alone))


def test_sampling(device, found):
    """The last request is greedy."""
    vocab_size = 200_064 // SHRINK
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
        found(f"12 tokens drawn from {vocab_size} {dtype} logits: the twin's", same)


@pytest.mark.title("exponential_")
def test_exponentials(device, found):
    """The network's noise is defined as what torch draws with a thread per token."""
    _need_cuda(device)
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
        found(f"{name}: largest error {error:.1e}", error <= 1e-6)
