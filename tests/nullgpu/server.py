"""The CUDA flavour on the null GPU, started as the network's node manager starts it."""

import os
import sysconfig
from pathlib import Path

from tests.nullgpu.card import Card
from tests.support.server import Server
from tools.common import cache_dir

IMAGE_ENV = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_USE_FLASHINFER_MOE_FP4": "1",
    "VLLM_USE_FLASHINFER_MOE_FP8": "1",
    "VLLM_MQ_MAX_CHUNKS": "64",
    "VLLM_RUNNER_TIMEOUT": "3600",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
# Warm-ups compile kernels for shapes that may never come. Without them, each kernel is
# compiled when a step first needs it. Later flags win.
_QUICK = [
    "--load-format=dummy",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=4096",
    "--gpu-memory-utilization=0.4",
    "-cc.prefill_cudagraph_capture_token_sizes=[8,1024]",
    "-cc.decode_cudagraph_capture_request_sizes=[1,8]",
    "--no-enable-flashinfer-autotune",
    "--kernel-config.enable_jit_warmup=false",
    "--kernel-config.enable_cutedsl_warmup=false",
]
# A card must never find what was tuned here, so every compiler gets a cache of its own.
_CACHES = (
    "VLLM_CACHE_ROOT",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
    "TILELANG_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "HUMMING_CACHE_DIR",
    "HUMMING_TMP_DIR",
)


def kernel_env(card):
    packages = Path(sysconfig.get_path("platlib"))
    cute = packages / "nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so"
    return {
        "VLLM_TARGET_DEVICE": "cuda",
        "CUDA_HOME": str(packages / "nvidia/cu13"),
        "CUTE_DSL_LIBS": f"{card.env['LD_PRELOAD']}{os.pathsep}{cute}",
        # Kernels that never run need no machine code.
        "NVCC_APPEND_FLAGS": "--fdevice-syntax-only",
        "VLLM_DEEP_GEMM_WARMUP": "skip",
        "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
        # These take minutes to compile. vLLM's sampler and DeepGEMM take their places.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "MAX_JOBS": "2",
        **{name: str(cache_dir() / "nullgpu" / name.lower()) for name in _CACHES},
    }


class NullServer(Server):
    """Make it in the CUDA flavour's environment. `card` tells what the engine did."""

    start_seconds = 3600

    def __init__(self, model, *args, env=None, num_devices=1):
        self.card = Card(num_devices)
        command = ["python", "-m", "vllm.poc.mlnode", f"--model={model.save()}"]
        command += [f"--served-model-name={model.name}", *model.flags, *_QUICK]
        ours = IMAGE_ENV | self.card.env | kernel_env(self.card)
        super().__init__(model.name, *args, env=ours | (env or {}), command=command)

    def post(self, path, body=None, **options):
        """A request may have to wait for its kernels to compile."""
        return super().post(path, body, **{"timeout": self.start_seconds} | options)
