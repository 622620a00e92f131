"""What the null GPU claims to do and to catch. test_card.py runs this file on it."""

import ctypes
import subprocess

import pytest
import torch
import triton
import triton.language as tl

from tests.nullgpu.card import Counts, Report
from tests.support import nvcc

NOTHING = Counts(0, 0, 0, 0, 0, 0)
NO_KERNEL_IMAGE = 209


@triton.jit
def store_one(out):
    tl.store(out, 1)


def zeros(size=4):
    return torch.zeros(size, dtype=torch.int64, device="cuda")


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def counted(work):
    before = Report().counts()
    work()
    return Report().counts() - before


def test_it_is_two_h100s():
    assert torch.cuda.device_count() == 2
    assert torch.cuda.get_device_capability(1) == (9, 0)


def test_copies_fills_and_comparisons_with_a_number_are_real():
    assert torch.arange(4).cuda().clone().tolist() == [0, 1, 2, 3]
    for dtype in (torch.int8, torch.bfloat16, torch.int32, torch.float32, torch.int64):
        assert torch.full([5], -3, dtype=dtype, device="cuda").tolist() == [-3] * 5
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.tensor([-1, 2, 5], dtype=dtype).cuda()
        assert (x > 2).tolist() == [False, False, True]
        assert (x >= 2).tolist() == [False, True, True]
        assert (x < 2).tolist() == [True, False, False]
        assert (x <= 2).tolist() == [True, True, False]


def test_torch_equal_is_real():
    x = torch.arange(6).view(2, 3).cuda()
    assert x.t().equal(x.clone().t())
    assert not x.equal(torch.zeros_like(x))


@pytest.mark.parametrize("size", [4, 100_001])
def test_a_kernels_output_is_zero_and_not_what_a_freed_tensor_held(size):
    x = torch.ones(size, dtype=torch.int64).cuda()
    seeds = torch.full([size], 2**62).cuda()
    address = seeds.data_ptr()
    del seeds
    output = x + x
    assert output.data_ptr() == address
    assert not output.cpu().any()


def test_it_counts_each_kind_of_work():
    x, pinned = zeros(), torch.zeros(4, dtype=torch.int64).pin_memory()
    matrix = torch.zeros(8, 8, device="cuda")
    assert counted(lambda: x + x) == NOTHING._replace(launches=1)
    assert counted(lambda: matrix @ matrix) == NOTHING._replace(launches=1)
    assert counted(lambda: store_one[(1,)](x)) == NOTHING._replace(launches=1)
    assert "store_one" in Report().kernels()
    upload = counted(lambda: x.copy_(pinned, non_blocking=True))
    assert upload == NOTHING._replace(uploads=1)
    assert counted(x.tolist) == NOTHING._replace(downloads=1, syncs=1)


def test_a_graph_copies_when_it_is_replayed_and_counts_once():
    x, y = torch.arange(4).cuda(), zeros()
    num_captures = Report().counts().captures
    graph, _ = captured(lambda: y.copy_(x) * 2)
    assert Report().counts().captures == num_captures + 1
    assert y.tolist() == [0, 0, 0, 0]
    assert counted(graph.replay) == NOTHING._replace(replays=1)
    assert y.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, lambda x: torch.cuda.synchronize()]
)
def test_it_refuses_a_wait_under_capture(wait):
    x = zeros(1)
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        captured(lambda: wait(x))


@pytest.mark.parametrize(
    ("use", "user"), [(store_one[(1,)], "store_one"), (torch.clone, "a copy")]
)
def test_it_refuses_a_graph_that_uses_a_freed_tensor(use, user, capfd):
    inputs = [zeros()]
    graph, _ = captured(lambda: use(inputs[0]))
    graph.replay()
    inputs.clear()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()
    assert f"{user} in it uses a freed tensor" in capfd.readouterr().err


def test_it_refuses_a_host_tensor_in_a_triton_kernel():
    with pytest.raises(ValueError, match="cpu tensor"):
        store_one[(1,)](torch.zeros(4, dtype=torch.int64))


def test_it_refuses_a_grid_beyond_the_cards_limit():
    store_one[(1, 65535)](zeros())
    with pytest.raises(RuntimeError, match="null GPU refused"):
        store_one[(1, 65536)](zeros())


def test_each_device_runs_out_of_its_own_memory():
    held = [torch.zeros(50 << 30, dtype=torch.int8, device=index) for index in (0, 1)]
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros_like(held[0])


@pytest.mark.parametrize(("arch", "error"), [(90, 0), (120, NO_KERNEL_IMAGE)])
def test_it_refuses_a_kernel_built_for_another_card(arch, error, tmp_path):
    (tmp_path / "k.cu").write_text(
        "__global__ void k() {}\n"
        'extern "C" int run() { k<<<1, 1>>>(); return cudaGetLastError(); }\n'
    )
    command = [nvcc.compiler().nvcc, f"-arch=sm_{arch}", "-shared", "-cudart=none"]
    command += ["--cudadevrt=none", "-Xcompiler=-fPIC", "k.cu", "-o", "k.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert ctypes.CDLL(tmp_path / "k.so").run() == error
