"""The Triton kernels without a GPU: interpreted, and compiled ahead of time."""

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support import zygote
from vllm.sm120 import routing


def test_interpreted_kernels_match_their_twins_and_a_plain_layer():
    zygote.run_interpreted("tests/sm120/interpreted_routing.py")


STEP = {"NUM_LOCAL": 128, "STEP": routing.SLOTS_PER_STEP}
ROWS = {"TOP_K": 8, "WIDTH": 3072, "COLUMNS": routing.COLUMNS_PER_PROGRAM}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [120, 121])
@pytest.mark.parametrize(
    ("name", "types", "constants"),
    [
        ("route", "*i32 *i32 *i64 *i32 i32", STEP | {"NUM_GLOBAL": 256}),
        ("route", "*i32 *i32 *i32 i32", STEP | {"NUM_GLOBAL": 0, "expert_map": None}),
        ("permute", "*u8 *fp32 *u8 *fp32 *i32 i32 i32 i32", ROWS | {"BLOCK": 128}),
        ("combine", "*bf16 *bf16 *i32 *fp32", ROWS | {"WEIGHTED": True}),
        ("combine", "*fp16 *fp16 *i32", ROWS | {"WEIGHTED": False, "weights": None}),
    ],
)
def test_kernels_compile_without_atomics(capability, name, types, constants):
    kernel, types = getattr(routing, f"{name}_kernel"), iter(types.split())
    signature = {
        name: "constexpr" if name in constants else next(types)
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"]
    assert "atom." not in compiled.asm["ptx"]
