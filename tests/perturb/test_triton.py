"""The Triton kernel without a GPU: interpreted, and compiled ahead of time."""

import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support import zygote
from vllm.perturb.kernels import sign_triton
from vllm.perturb.kernels import triton_kernels as kernels

FORMATS = {"fp32": "*i32", "fp16": "*i16", "bf16": "*i16", "fp8": "*i8"}
CAPABILITIES = [80, 90, 100, 120]


@pytest.mark.slow
def test_the_interpreted_kernel_matches_its_twin():
    names = "kernels", "signs", "hooks"
    zygote.run_interpreted(*(f"tests/perturb/test_{name}.py" for name in names))


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        pytest.param(capability, name, marks=[pytest.mark.slow] * (i != j))
        for i, capability in enumerate(CAPABILITIES)
        for j, name in enumerate(FORMATS)
    ],
)
def test_the_kernel_compiles_without_approximate_or_fused_arithmetic(capability, name):
    constants = {"FORMAT": name, "GROUPS": kernels.GROUPS_PER_PROGRAM}
    signature = {
        **dict.fromkeys(["out", "base"], FORMATS[name]),
        **{"blocks": "*i64", "scales": "*fp32", "seeds": "*i64", "sigmas": "*fp32"},
        **{"num_changed": "*i64", "num_terms": "i32", "programs_per_block": "i32"},
        **dict.fromkeys(constants, "constexpr"),
    }
    source = ASTSource(kernels.perturb_kernel, signature, constants)
    compiled = triton.compile(
        source, GPUTarget("cuda", capability, 32), kernels.OPTIONS
    )
    ptx = compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert "sqrt.rn.f32" in ptx
    assert "div.rn.f32" in ptx
    # Without `.rn` the assembler may fuse a product into a sum.
    assert not re.search(r"\bfma\.|\.approx|\.ftz|div\.full|\b(mul|add|sub)\.f\d", ptx)


def compiled_for(capability, kernel, pointers, constants):
    constants = constants | {"ITEMS": 1, "GROUPS": sign_triton.GROUPS_PER_STEP}
    kinds = pointers | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), sign_triton.OPTIONS
    )


@pytest.mark.parametrize(
    ("capability", "name", "rank", "has_experts"),
    [
        (90, "bf16", 1, True),
        (120, "bf16", 1, False),
        pytest.param(80, "fp16", 3, True, marks=pytest.mark.slow),
        pytest.param(100, "fp32", 64, False, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_of_members_compile(capability, name, rank, has_experts):
    pointers = {"y": FORMATS[name], "x": FORMATS[name], "segments": "*i64"}
    pointers |= {"tokens": "*i64", "experts": "*i32", "gates": "*fp32"}
    constants = {"FORMAT": name, "RANK": rank}
    constants["PADDED_RANK"] = triton.next_power_of_2(rank)
    if not has_experts:
        constants |= {"experts": None, "gates": None}
    kernel = compiled_for(capability, sign_triton.members_kernel, pointers, constants)
    assert kernel.asm["cubin"]
    assert "atom" not in kernel.asm["ptx"]  # So a member's sums have a fixed order.
    pointers = {"out": "*fp32", "keys": "*i64", "name": "i64"}
    assert compiled_for(capability, sign_triton.signs_kernel, pointers, {}).asm["cubin"]
