"""The Triton kernels without a GPU: interpreted, and compiled ahead of time."""

import pytest

from tests.poc.kernels.test_triton import ptx
from tests.support import zygote
from vllm.replay.kernels import triton_kernels as kernels

pytestmark = pytest.mark.slow


def test_the_interpreted_kernels_match_their_twins():
    zygote.run_interpreted("tests/replay/test_kernels.py")


@pytest.mark.parametrize(("capability", "dtype"), [(90, "fp32"), (120, "bf16")])
def test_the_kernels_compile_with_exact_logarithms(capability, dtype):
    cases = {
        kernels.draw_kernel: (
            {"best_scores": "*fp32", "best_tokens": "*i64", "logits": f"*{dtype}"}
            | dict.fromkeys(["slots", "positions", "seeds"], "*i64")
            | {"temperatures": "*fp32", "prompt_lens": "*i32"}
            | {"stride": "i32", "vocab_size": "i32"},
            {"BLOCK": kernels.BLOCK},
        ),
        kernels.exponentials_kernel: (
            {"out": "*fp32"}
            | dict.fromkeys(["seeds", "steps", "tokens"], "*i64")
            | {"size": "i32"},
            {"BLOCK": kernels.BLOCK},
        ),
        kernels.accept_kernel: (
            {"sampled": "*i64", "num_sampled": "*i32", "drawn": "*i64"}
            | {"inputs": "*i32", "first_rows": "*i32"},
            {"WIDTH": 3, "LANES": 4},
        ),
    }
    for kernel, (signature, constants) in cases.items():
        assert ".approx" not in ptx(kernel, signature, constants, {}, capability)
