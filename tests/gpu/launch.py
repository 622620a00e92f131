"""Start a case's servers side by side, and keep their logs."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests

from tests.gpu.models import MODELS, oracle_of
from tests.gpu.subject import Subject
from tests.perturb import checkpoints
from tests.support.server import INSPECTED, ONE_PROCESS, SMALL, Server, ServerExited

# These also start their server without PoC. Only in float32 or without the compiler,
# whose tuning differs from one start to the next, must the two agree closely.
PARITY_CASES = ("dense-graphs", "dense-eager", "fp8-eager")
# Members would take a second server here, which is slow to compile.
WITHOUT_MEMBERS = "fp8-graphs"

_FEATURES = (
    "--sampling-noise=philox",
    "--enable-tinker",
    "--enable-perturb",
)
_MEMBERS = "--perturb-members=3"
_POC = ("--enable-poc", "--poc-step-tokens=128", "--poc-callback-interval=0.2")
# A step of over 64 tokens runs compiled, but outside any graph.
_GRAPHS = (
    "--no-enforce-eager",
    "-cc.prefill_cudagraph_capture_token_sizes=[8,64]",
    "-cc.decode_cudagraph_capture_request_sizes=[1,4]",
)
# The runner's limit on the case is what ends a hang.
PATIENT_SECONDS = 86_400
# Warm-ups and tuning compile kernels for shapes that never come here.
_QUICK_FLAGS = (
    "--no-enable-flashinfer-autotune",
    "--kernel-config.enable_jit_warmup=false",
    "--kernel-config.enable_cutedsl_warmup=false",
)
# On older cards Triton's experts cannot multiply FP8, and vLLM takes Marlin's.
_FIRST_FP8_CARD = (8, 9)
_QUICK_ENV = {
    # FlashInfer's sampler, products and experts would each take minutes to compile.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# A row of the table in which vLLM logs each kind of layer's back end.
_CHOICE = re.compile(r"(\w+) +\| +\d+ \| (\w+)")
_ERROR = re.compile(r"\w*(?:Error|Exception): .*")


class KeptServer(Server):
    """Its log outlasts it."""

    start_seconds = PATIENT_SECONDS

    def __init__(self, order, name, model, flags, env):
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        env = {**INSPECTED, **_QUICK_ENV, **env}
        if order.machine.has_gpu:
            command += _QUICK_FLAGS
            if any(flag.startswith("--kv-cache-memory-bytes") for flag in flags):
                # This then only says how much must be free.
                command.append("--gpu-memory-utilization=0.02")
            if order.machine.capability >= _FIRST_FP8_CARD:
                command.append("--moe-backend=triton")
        else:
            env = {**env, **ONE_PROCESS}
        super().__init__(model, *flags, *order.server_flags, env=env, command=command)
        self.log_path = Path(order.logs, f"{name}.log")

    def post(self, path, body=None, **options):
        """A request may have to wait for its kernels to compile."""
        return super().post(path, body, **{"timeout": PATIENT_SECONDS} | options)

    def start(self, stack):
        try:
            stack.enter_context(self)
        except ServerExited:
            raise self._death() from None

    def name_kernels(self, found):
        for kind, backend in dict.fromkeys(_CHOICE.findall(self.log)):
            found(f"{kind}: {backend}")

    def assert_alive(self):
        """If the engine has died, the checks that it failed do not say why."""
        try:
            self.get("/health").raise_for_status()
        except requests.RequestException:
            raise self._death() from None

    def _death(self) -> RuntimeError:
        return RuntimeError(f"{self.log_path.name}: {_cause(self.log)}")


def _cause(log: str) -> str:
    """After an error of the engine's, the API server only says that the engine died."""
    of_the_engine = "\n".join(
        re.findall(r"^\(EngineCore.* ERROR .*", log, re.MULTILINE)
    )
    return (_ERROR.findall(of_the_engine) or _ERROR.findall(log) or ["it exited"])[-1]


@contextmanager
def side_by_side(*servers):
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(servers)) as pool:
            list(pool.map(lambda server: server.start(stack), servers))
        yield


@contextmanager
def serve(order, case):
    """The subject of a case such as `moe-graphs`, with every feature on."""
    kind, mode = case.split("-")
    model, has_graphs = MODELS[kind], mode == "graphs"
    path = model.save()
    flags = [*SMALL, f"--dtype={model.dtype}", *_FEATURES, *_GRAPHS * has_graphs]
    flags.append(f"--perturb-base={'device' if has_graphs else 'host'}")
    if order.machine.has_gpu and model.dtype == "float32":
        flags.append("--attention-backend=TRITON_ATTN")
    # Triton would multiply float32 as TF32, which keeps only 10 bits of it.
    env = {"TRITON_F32_DEFAULT": "ieee"}
    # With experts, a server that mines or replays takes no members.
    has_experts = kind != "dense"
    voting = [*flags, "--enable-replay", *[_MEMBERS] * (not has_experts)]
    wanted = {"server": [*voting, *_POC]}
    if case in PARITY_CASES:
        wanted["without-poc"] = voting
    if has_experts and case != WITHOUT_MEMBERS:
        wanted["members"] = [*flags, _MEMBERS]
    servers = {
        name: KeptServer(order, f"{case}.{name}", path, its_flags, env)
        for name, its_flags in wanted.items()
    }
    tensors = checkpoints.read(path)
    oracle = oracle_of(path, tensors)
    with side_by_side(*servers.values()):
        yield Subject(
            *(servers["server"], tensors, oracle, model.limits),
            without_poc=servers.get("without-poc"),
            with_members=servers.get("members"),
            has_graphs=has_graphs,
            is_null=order.machine.is_null,
        )
