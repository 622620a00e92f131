"""The cases that serve a tiny model, such as `moe-graphs`: one server, every check."""

from contextlib import ExitStack

import torch

from benchmarks.gpu import (
    chat_checks,
    launch,
    perturb_checks,
    poc_checks,
    replay_checks,
)
from benchmarks.gpu.cases import Order
from benchmarks.gpu.launch import KeptServer
from benchmarks.gpu.models import FLOAT32, MODELS
from benchmarks.gpu.results import Recorder
from benchmarks.gpu.subject import Subject
from tests.perturb import checkpoints
from tests.support.server import SMALL

CHECKS = {
    "chat": chat_checks.chat,
    "prefill scheme": poc_checks.prefill_scheme,
    "decode scheme": poc_checks.decode_scheme,
    "preemption": poc_checks.preemption,
    "chat beside a round": poc_checks.chat_beside_a_round,
    "replay": replay_checks.replay,
    "audit": replay_checks.audit,
    "/sample": chat_checks.sample,
    "perturbation": perturb_checks.perturbation,
    "population": perturb_checks.population,
    "commit": perturb_checks.commit,
}
# These also start their server without PoC. Only in float32 or without the compiler,
# whose tuning differs from one start to the next, must the two agree closely.
_PARITY_CASES = ("dense-graphs", "dense-eager", "fp8-eager")
# Members put hooks on every layer. A host that mines has none, and nor has this case.
_WITHOUT_MEMBERS = "fp8-graphs"

_FEATURES = (
    "--enable-replay",
    "--sampling-noise=philox",
    "--enable-tinker",
    "--enable-perturb",
)
_POC = ("--enable-poc", "--poc-step-tokens=128", "--poc-callback-interval=0.2")
# A step of over 64 tokens runs compiled, but outside any graph.
_GRAPHS = (
    "--no-enforce-eager",
    "-cc.prefill_cudagraph_capture_token_sizes=[8,64]",
    "-cc.decode_cudagraph_capture_request_sizes=[1,4]",
)
# Triton would multiply float32 as TF32, which keeps only 10 bits of it.
_ENV = {"TRITON_F32_DEFAULT": "ieee"}


def run(order: Order, recorder: Recorder) -> None:
    torch.set_num_threads(1)  # The oracle shares the cores with every other case.
    kind, mode = order.name.split("-")
    model, has_graphs = MODELS[kind], mode == "graphs"
    path = model.save()
    flags = [*SMALL, f"--dtype={model.dtype}", *_FEATURES, *_GRAPHS * has_graphs]
    flags.append(f"--perturb-base={'device' if has_graphs else 'host'}")
    checks = dict(CHECKS)
    if order.name == _WITHOUT_MEMBERS:
        del checks["population"]
    else:
        flags.append(f"--perturb-members={perturb_checks.NUM_SLOTS}")
    if order.machine.has_gpu and model.dtype == "float32":
        flags.append("--attention-backend=TRITON_ATTN")
    servers = [KeptServer(order, "server", path, [*flags, *_POC], _ENV)]
    if order.name in _PARITY_CASES:
        servers.append(KeptServer(order, "without-poc", path, flags, _ENV))
    tensors = checkpoints.read(path)
    subject = Subject(servers[0], tensors, model.limits, order.machine.is_null)

    with ExitStack() as stack:
        if not recorder.run("start", launch.start(stack, *servers)):
            return
        for name, check in checks.items():
            recorder.run(name, check(subject))
        for other in servers[1:]:
            recorder.run("parity", poc_checks.parity(subject, other, FLOAT32.logprob))
        recorder.run("self-check", poc_checks.self_check(subject))
        recorder.run("graphs", poc_checks.graph_use(subject, has_graphs))
        recorder.run("health", servers[0].health())
