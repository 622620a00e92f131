"""The Triton kernels without a GPU: interpreted, and compiled ahead of time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support import zygote
from tests.support.data import ROOT
from vllm.poc.kernels import triton_fused, triton_heads, triton_inputs
from vllm.poc.kernels import triton_kernels as kernels


def test_interpreted_kernels_match_their_twins():
    names = "against_twins", "step_kernels"
    zygote.run_interpreted(*(f"tests/poc/kernels/test_{name}.py" for name in names))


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


@pytest.mark.parametrize("capability", [90, 120])
def test_the_fused_kernels_keep_every_rounding(capability):
    states = "total", "normed", "x", "residual", "v", "weight"
    mixing = dict.fromkeys(["post", "comb"], "*fp32")
    cases = {
        triton_fused.add_kernel: (dict.fromkeys(states, "*bf16") | {"eps": "fp32"}, {}),
        triton_fused.mix_kernel: (
            dict.fromkeys(["x", "streams", "v"], "*bf16") | mixing,
            {"COUNT": 4},
        ),
    }
    options = triton_fused.options(5 * 4096)
    for kernel, (signature, constants) in cases.items():
        code = ptx(kernel, signature, {"WIDTH": 300} | constants, options, capability)
        assert not re.search(r"\b(mul|add|sub)\.b?f\d|\bfma\.|\.approx|div\.full", code)


@pytest.mark.parametrize("capability", [90, 120])
def test_the_steps_kernels_compile_at_the_networks_sizes(capability):
    sizes = {"WIDTH": 3072, "LANES": 4096}
    tables = {"points": "*i32", "seeds": "*i64"}
    cases = {
        triton_inputs.feed_kernel: (
            {"embeddings": "*bf16", "token_ids": "*i32", "routes": "*i64"}
            | {"rows": "*i32", **tables},
            {"VOCAB_SIZE": 200064, "NUM_SEEDS": 66, "WIDTH": 3072}
            | {"NUM_GATES": 62, "GATE_LANES": 64},
        ),
        triton_inputs.route_kernel: (
            {"out": "*fp32", "logits": "*fp32", "hashes": "*i64", "stride": "i32"},
            {"NUM_COLUMNS": 288, "WIDTH": 288, "TOP_K": 8, "LANES": 512},
        ),
        triton_heads.project_kernel: (
            {"out": "*fp32", "states": "*bf16", "seeds": "*i64", "k": "i32"},
            sizes,
        ),
        triton_heads.score_kernel: (
            {"tokens": "*i64", "margins": "*fp32", "hidden": "*bf16", "scored": "*i32"}
            | {**tables, "codebook": "*fp32"},
            {"NUM_STEPS": 4097, "NUM_SEEDS": 66, **sizes},
        ),
    }
    for kernel, (signature, constants) in cases.items():
        code = ptx(kernel, signature, constants, triton_heads.HEAD_OPTIONS, capability)
        assert not re.search(r"\.approx|div\.full", code)


def test_the_mathematics_and_kernels_need_none_of_vllm():
    modules = [
        *(
            f"vllm.poc.{path.stem}"
            for path in Path(ROOT, "vllm/poc").glob("[!_]*.py")
            if path.stem != "mlnode"
        ),
        "vllm.poc.kernels.triton_kernels",
    ]
    script = (
        "import sys, types; package = sys.modules['vllm'] = types.ModuleType('vllm');"
        f"package.__path__ = [{str(ROOT / 'vllm')!r}]; import {', '.join(modules)}"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
