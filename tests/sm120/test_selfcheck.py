"""The start-up check passes right kernels and fails wrong ones."""

import pytest
import torch

from tests.sm120 import stand_ins
from vllm.sm120 import checks, ops, routing, selfcheck, twins

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def upstream(monkeypatch, twin_library):
    stand_ins.replace_upstream(monkeypatch)
    stand_ins.replace_triton(monkeypatch)
    stand_ins.replace_quantizers(monkeypatch)


def test_right_kernels_pass_on_every_tile(twin_library):
    assert checks.report(checks.against_twins(CPU, wide=128))
    assert checks.report(selfcheck.against_upstream(CPU))
    tried = {(groups > 1, tile) for groups, _, tile in twin_library.launches}
    assert len(tried) == 2 * len(ops.TILE_ROWS)


def shares_a_scale(problem, tile_rows):
    problem.b_scale_strides[1] = 0


def drops_a_block_in_one_tile(problem, tile_rows):
    problem.k -= 128 * (tile_rows == 64)


@pytest.mark.parametrize("fault", [shares_a_scale, drops_a_block_in_one_tile])
@pytest.mark.parametrize(
    "check",
    [selfcheck.dense, lambda s: checks.dense(s, 576), lambda s: checks.grouped(s, 576)],
)
def test_a_wrong_gemm_fails(samples, twin_library, fault, check):
    def launch(problem, tile_rows, device):
        fault(problem, tile_rows)
        twin_library.launch(problem, tile_rows, device)

    ops.implement(launch, "cpu")
    assert not all(ok for _, ok in check(samples))


def test_wrong_routing_fails(samples, monkeypatch):
    monkeypatch.setattr(routing, "route", lambda ids, *a: twins.route(ids ^ 1, *a))
    assert not all(ok for _, ok in checks.permutation(samples))
    assert not all(ok for _, ok in selfcheck.moe(samples))


def test_one_nan_fails(capsys):
    ours = torch.ones(3, 4).half()
    ours[1, 2] = torch.nan
    assert not checks.report(iter([checks.compare("x", ours, torch.ones(3, 4))]))
    assert capsys.readouterr().out.startswith("FAIL x")
