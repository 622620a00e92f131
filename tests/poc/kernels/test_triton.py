"""The Triton kernels without a GPU: interpreted, and compiled ahead of time."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.data import ROOT
from vllm.poc.kernels import triton_kernels as kernels


def test_interpreted_kernels_match_their_twins():
    # Triton reads the variable as it is imported, hence the new process.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/poc/kernels/test_against_twins.py",
    ]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def ptx(kernel, signature, constants, options, capability):
    source = ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_kernels_compile_without_approximate_or_fused_arithmetic(capability, dtype):
    normal = ptx(
        kernels.normal_kernel,
        {"out": f"*{dtype}", "spans": "*i64", "programs_per_span": "i32"},
        {"PAIRS": kernels.PAIRS_PER_PROGRAM},
        kernels.NORMAL_OPTIONS,
        capability,
    )
    assert "sqrt.rn" in normal
    assert not re.search(r"\b(sin|cos|lg2|sqrt)\.approx", normal)
    reflect = ptx(
        kernels.reflect_kernel,
        dict.fromkeys(["out", "x", "v"], f"*{dtype}"),
        {"WIDTH": 576},
        kernels.REFLECT_OPTIONS,
        capability,
    )
    # Without `.rn` the assembler may fuse a product into a sum.
    assert not re.search(r"\b(mul|add|sub)\.b?f\d", reflect)
    # sm_80 spells each bfloat16 operation as an fma with a constant, rounding once.
    fused = r"\bfma\.rn\.f" if (dtype, capability) == ("bf16", 80) else r"\bfma\."
    assert not re.search(fused, reflect)


def test_the_mathematics_and_kernels_need_none_of_vllm():
    modules = [
        *(f"vllm.poc.{path.stem}" for path in Path(ROOT, "vllm/poc").glob("[!_]*.py")),
        "vllm.poc.kernels.triton_kernels",
    ]
    script = (
        "import sys, types; package = sys.modules['vllm'] = types.ModuleType('vllm');"
        f"package.__path__ = [{str(ROOT / 'vllm')!r}]; import {', '.join(modules)}"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
