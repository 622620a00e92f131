"""Start a case's servers side by side, and keep their logs."""

import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import requests

from benchmarks.gpu.cases import Order
from benchmarks.gpu.results import Check
from tests.support.server import INSPECTED, ONE_PROCESS, Server, ServerExited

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

    def __init__(
        self,
        order: Order,
        label: str,
        model: str,
        flags: Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        env = {**INSPECTED, **_QUICK_ENV, **env}
        if order.machine.has_gpu:
            # With --kv-cache-memory-bytes, this only says how much must be free.
            command += [*_QUICK_FLAGS, "--gpu-memory-utilization=0.02"]
            if order.machine.capability >= _FIRST_FP8_CARD:
                command.append("--moe-backend=triton")
        else:
            env = {**env, **ONE_PROCESS}
        super().__init__(model, *flags, *order.server_flags, env=env, command=command)
        self.log_path = Path(order.logs, f"{order.name}.{label}.log")

    def post(self, path: str, body: Any = None, **options: Any) -> requests.Response:
        """A request may have to wait for its kernels to compile."""
        return super().post(path, body, **{"timeout": PATIENT_SECONDS} | options)

    def start(self, stack: ExitStack) -> None:
        try:
            stack.enter_context(self)
        except ServerExited:
            raise self._death() from None

    def health(self) -> Check:
        """If the engine has died, the checks that it failed do not say why."""
        try:
            self.get("/health").raise_for_status()
        except requests.RequestException:
            raise self._death() from None
        yield "the server still answers", True

    def _death(self) -> RuntimeError:
        return RuntimeError(f"{self.log_path.name}: {_cause(self.log)}")


def _cause(log: str) -> str:
    """After an error of the engine's, the API server only says that the engine died."""
    of_the_engine = "\n".join(
        re.findall(r"^\(EngineCore.* ERROR .*", log, re.MULTILINE)
    )
    return (_ERROR.findall(of_the_engine) or _ERROR.findall(log) or ["it exited"])[-1]


def start(stack: ExitStack, *servers: KeptServer) -> Check:
    """They run until `stack` closes. The findings name the kernels that vLLM chose."""
    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(lambda server: server.start(stack), servers))
    for kind, backend in dict.fromkeys(_CHOICE.findall(servers[0].log)):
        yield f"{kind}: {backend}", True
