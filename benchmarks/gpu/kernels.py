"""The case `kernel-speed`."""

from collections.abc import Callable, Iterator
from functools import partial

import pytest
import torch

from benchmarks.timing import interleave
from tests.gpu.plugin import Found
from vllm.perturb import kernels as perturb
from vllm.perturb.kernels import blocks, segments, signs
from vllm.poc.chain import load_codebook
from vllm.poc.kernels import Kernels
from vllm.poc.spans import Span
from vllm.replay import kernels as sampling
from vllm.replay.kernels.twins import Requests

pytestmark = pytest.mark.gpu(case="kernel-speed")

# MiniMax's sizes, a step of the prefill scheme, and one of the decode scheme.
_WIDTH, _VOCAB_SIZE, _NUM_GATES, _NUM_EXPERTS, _TOP_K = 3072, 200_064, 62, 256, 8
_NUM_TOKENS, _SEQ_LEN, _NUM_NONCES = 32_768, 1024, 1024
_CALLS, _ROUNDS = 10, 9
_DEVICE = torch.device("cuda")

# A name, the bytes that a call must read and write, and the call.
Timed = tuple[str, int, Callable[[], object]]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=_DEVICE).to(dtype)


def _poc_kernels() -> Iterator[Timed]:
    kernels = Kernels.for_device(_DEVICE)
    states, out = _random(_NUM_TOKENS, _WIDTH), _random(_NUM_TOKENS, _WIDTH)
    size = _SEQ_LEN * _WIDTH
    spans = [Span(n, size, 0, size, n * size) for n in range(_NUM_TOKENS // _SEQ_LEN)]
    yield "prompts' inputs", out.nbytes, partial(kernels.fill_normal, out, spans)
    reflect = partial(kernels.reflect, states, _random(_WIDTH), out)
    yield "reflection", 2 * out.nbytes, reflect
    v, weight = _random(_WIDTH) / _WIDTH, _random(_WIDTH)
    add = partial(kernels.reflect_add, states, out, v, weight, 1e-6)
    yield "reflection with the add and norm", 4 * out.nbytes, add
    streams = _random(_NUM_TOKENS, 4, _WIDTH)
    shares = (_random(_NUM_TOKENS, 4, n, dtype=torch.float32) / 4 for n in (1, 4))
    mix = partial(kernels.reflect_mix, states, streams, v, *shares)
    yield "reflection with the mix of streams", 9 * out.nbytes, mix

    hidden, fed = states[:_NUM_NONCES], out[:_NUM_NONCES]
    slots = torch.arange(_NUM_NONCES, dtype=torch.int32, device=_DEVICE)
    ones, points = torch.ones_like(slots), slots % 16
    seeds = torch.randint(2**32, (_NUM_NONCES, 4 + _NUM_GATES), device=_DEVICE)
    routes = torch.zeros_like(seeds[:, :_NUM_GATES])
    rows = torch.stack([slots, ones, ones], 1)
    feed = partial(kernels.feed, fed, None, routes, rows, points, seeds, _VOCAB_SIZE)
    yield "a decode step's inputs", fed.nbytes + 2 * routes.nbytes, feed
    logits = _random(_NUM_NONCES, _NUM_EXPERTS, dtype=torch.float32)
    route = partial(kernels.route, logits, routes[:, 0], _NUM_EXPERTS, _TOP_K)
    yield "seeded routing", 2 * logits.nbytes, route
    project = partial(kernels.project, hidden, seeds[:, :12].contiguous())
    yield "the prefill scheme's head", hidden.nbytes, project
    margins = _random(_NUM_NONCES, 2, dtype=torch.float32)
    scored = torch.stack([slots, slots, ones, -ones], 1)
    codebook = load_codebook().to(_DEVICE)
    score = partial(kernels.score, margins, hidden, scored, points, seeds, codebook)
    yield "the decode scheme's head", hidden.nbytes, score


def _weight_kernels() -> Iterator[Timed]:
    kernel, noise = perturb.Kernel.for_device(_DEVICE), blocks.Noise([(7, 1)], _DEVICE)
    block = blocks.Block(_NUM_TOKENS, _WIDTH, 0, _WIDTH, 1, 0, 0, _WIDTH)
    block = block._replace(col_shift=7)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        base = _random(_NUM_TOKENS, _WIDTH, dtype=dtype)
        plan = blocks.Layout(base, [block], torch.ones(_WIDTH >> 7))
        write = partial(kernel, torch.empty_like(base), base, plan, noise)
        yield f"weight noise in {dtype}", 2 * base.nbytes, write

    x, y = _random(_NUM_TOKENS, _WIDTH), _random(_NUM_TOKENS, _WIDTH)
    whole = segments.Segment(0, 0, 0, _WIDTH, 0, 0, _WIDTH, 0)
    table = segments.segment_table([[whole]], _WIDTH, _WIDTH).to(_DEVICE)
    members = [signs.token_row(seed, 0.001, 1) for seed in range(_NUM_TOKENS)]
    tokens, kernels = (
        torch.tensor(members).to(_DEVICE),
        signs.SignKernels.for_device(_DEVICE),
    )
    add = partial(kernels.add_members, y, x, table, tokens, 1)
    yield "members' noise", x.nbytes + 2 * y.nbytes, add


def _sampling_kernels() -> Iterator[Timed]:
    logits = _random(256, _VOCAB_SIZE, dtype=torch.float32)
    slots = torch.arange(len(logits), device=_DEVICE)
    requests = Requests(slots, torch.ones_like(logits[:, 0]), slots.int())
    draw = partial(sampling.for_device(_DEVICE).draw, logits, slots, slots, requests)
    yield "a seeded draw of 256 tokens", logits.nbytes, draw


@torch.inference_mode()
def _against_a_copy(kernels: Iterator[Timed], found: Found) -> None:
    """The copy is many times larger than any card's L2 cache."""
    torch.manual_seed(0)
    source = torch.zeros(2**29, dtype=torch.uint8, device=_DEVICE)
    copy = partial(torch.empty_like(source).copy_, source)

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(_CALLS):
            call()

    copy_rates = []
    for name, num_bytes, call in kernels:
        contenders = {"ours": partial(repeat, call), "copy": partial(repeat, copy)}
        seconds = interleave(contenders, _ROUNDS, torch.cuda.synchronize)
        ours = [each / _CALLS for each in seconds["ours"]]
        rates = [_CALLS * 2 * source.nbytes / each for each in seconds["copy"]]
        shares = [num_bytes / s / rate for s, rate in zip(ours, rates, strict=True)]
        copy_rates += rates
        found.figure(name, [1e6 * each for each in ours], "µs")
        target = "0.8" if name == "reflection" else ""
        found.figure(f"{name} / copy rate", shares, "x", target)
    found.figure("copy rate", [rate / 1e9 for rate in copy_rates], "GB/s")


@pytest.mark.title("PoC")
def time_poc(found: Found) -> None:
    _against_a_copy(_poc_kernels(), found)


def time_perturbation(found: Found) -> None:
    _against_a_copy(_weight_kernels(), found)


def time_sampling(found: Found) -> None:
    _against_a_copy(_sampling_kernels(), found)
