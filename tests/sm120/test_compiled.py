"""What nvcc makes of the kernels, inspected and run without a GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.sm120.machine import Machine
from tests.support import nvcc
from tools import sm120
from tools.common import BuildError
from vllm.sm120 import ops, twins
from vllm.sm120.checks import Samples, compare
from vllm.sm120.library import Library, Problem

pytestmark = pytest.mark.slow

GUESSES = (1, 100, 1000)


@pytest.fixture(scope="module")
def library():
    return nvcc.compiler().build_library()


@pytest.fixture(scope="module")
def host_check():
    return nvcc.compiler().build(Path(__file__).with_name("host_check.cu"))


@pytest.fixture(scope="module")
def machine(library, host_check):
    return Machine(nvcc.cuobjdump("-ptx", library), host_check)


@pytest.fixture
def samples(machine):
    ops.implement(machine.launch, "cpu")
    return Samples(torch.device("cpu"))


def instructions(library):
    """Each kernel's, in SASS."""
    kernels = nvcc.cuobjdump("-sass", library).split("Function :")[1:]
    assert len(kernels) == len(ops.TILE_ROWS)
    pattern = r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)"
    return [set(re.findall(pattern, kernel)) for kernel in kernels]


def assert_like_the_twin(*operands):
    name, close = compare("dense", ops.scaled_mm(*operands), twins.scaled_mm(*operands))
    assert close, name


def test_every_mma_is_the_full_rate_one_and_nothing_spills(library):
    for names in instructions(library):
        assert {n for n in names if "MMA" in n} == {"QMMA.SF.16832.F32.E4M3.E4M3.E8"}
        assert not [name for name in names if name.startswith(("STL", "LDL"))]
        assert any(name.startswith("UTMALDG") for name in names)
    # With fewer registers at the start, the math warps would wait for theirs for ever.
    # The 1024 bytes are those that the driver reserves.
    usage = nvcc.cuobjdump("-res-usage", library)
    assert usage.count("REG:168 STACK:0 SHARED:1024 LOCAL:0") == len(ops.TILE_ROWS)


def test_the_library_loads_by_itself_and_refuses_before_it_launches(library):
    assert "cuda" not in subprocess.check_output(["ldd", library], text=True)
    assert not hasattr(ctypes.CDLL(library), "cudaLaunchKernel")
    gemm = Library(library).gemm
    sizes = {"m": 1, "n": 128, "num_groups": 1}
    problem = Problem(*[256] * 5, None, 128, 128, 128, k=128, **sizes)
    assert gemm(problem, 48, None) == b"there is no tile of that height"
    problem.k = 100
    assert gemm(problem, 32, None) == b"K is not a multiple of 128"


def test_the_host_checks_pass_and_shared_memory_fits(host_check):
    done = subprocess.run([host_check], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    shared = dict(re.findall(r"tile (\d+) shared (\d+)", done.stdout))
    assert tuple(map(int, shared)) == ops.TILE_ROWS
    assert max(map(int, shared.values())) <= 101_376


def test_the_hopper_twin_compiles_with_real_mmas():
    twin = nvcc.compiler("sm_90a").build(sm120.SOURCES / "library.cu", "-shared")
    assert Library(twin).gemm
    for names in instructions(twin):
        assert any("MMA" in name for name in names)


def test_plain_sm_120_is_refused_rather_than_compiled_to_a_stub(tmp_path, monkeypatch):
    monkeypatch.setattr(sm120, "SOURCES", tmp_path)
    (tmp_path / "common.options").write_text("-std=c++17 -E")
    (tmp_path / "sm_120.options").write_text("-arch=sm_120")
    source = Path(__file__).parents[2] / "csrc/sm120/atoms.cuh"
    with pytest.raises(BuildError, match="Compile for sm_120f"):
        nvcc.compiler("sm_120").build(source, "-x", "cu")


@pytest.mark.parametrize("dtype", ops.OUT_DTYPES)
def test_emulated_groups_match_the_twin_with_the_same_bits_from_every_tile(
    samples, dtype
):
    # Empty, tiny and tile-straddling groups, ragged N, and rows that are in no group.
    offsets = torch.tensor([0, 0, 1, *[131] * 9], dtype=torch.int32)
    a, b = samples.activations(134, 256), samples.weights(11, 130, 256)
    operands = (a.values, b.values, a.scales, b.scales, offsets)
    blank = samples.normal(134, 130).to(dtype)
    twins.grouped_scaled_mm(twin := blank.clone(), *operands)
    outs = [blank.clone() for _ in GUESSES]
    for out, guess in zip(outs, GUESSES, strict=True):
        ops.grouped_scaled_mm(out, *operands, guess)
    name, close = compare("grouped", outs[0], twin)
    assert close, name
    assert all(out.equal(outs[0]) for out in outs)
    assert outs[0][131:].equal(blank[131:])


@pytest.mark.parametrize("tile_rows", ops.TILE_ROWS)
def test_emulated_pipelines_wrap_around(samples, machine, tile_rows):
    ops.implement(lambda p, _, device: machine.launch(p, tile_rows, device), "cpu")
    a, b = samples.activations(20, 9 * 128), samples.weights(33, 9 * 128)
    assert_like_the_twin(
        a.values, b.values, a.scales.contiguous(), b.scales, torch.half
    )


@pytest.mark.parametrize("a_shape", [(1, 1), (40, 1)])
def test_emulated_shared_scales_and_strided_operands(samples, a_shape):
    a, b = samples.activations(40, 384).values, samples.weights(192, 512).values
    scales = (samples.scales(*a_shape), samples.scales(1, 1))
    assert_like_the_twin(a[:, 128:], b[:, :256], *scales, torch.bfloat16)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [(127, 128, "dense: error"), (33, 34, "deadlock")],
    ids=["hardware scale", "barrier count"],
)
def test_the_emulator_notices_a_wrong_constant(
    samples, library, host_check, right, wrong, complaint
):
    text = nvcc.cuobjdump("-ptx", library)
    text = re.sub(rf"(mov\.b32\s+%r\d+), {right};", rf"\1, {wrong};", text)
    ops.implement(Machine(text, host_check).launch, "cpu")
    a, b = samples.activations(4, 128), samples.weights(8, 128)
    with pytest.raises(AssertionError, match=complaint):
        assert_like_the_twin(a.values, b.values, a.scales, b.scales, torch.half)
