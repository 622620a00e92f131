import sys

import pytest
import torch

from benchmarks import detection
from tests.support.data import ROOT


@pytest.mark.slow
def test_the_manual_has_the_tables_that_the_recordings_give(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["detection", f"--plots={tmp_path}"])
    monkeypatch.setattr(detection, "Server", None)  # The recordings are complete.
    detection.main()
    tables = capsys.readouterr().out.strip().split("\n\n")
    manual = (ROOT / "docs/detection.md").read_text()
    assert len(tables) == 3
    assert [table for table in tables if table not in manual] == []
    assert sorted(p.name for p in tmp_path.iterdir() if f"({p.name})" in manual) == [
        "calibration.png",
        "detection.png",
    ]


def test_weights_are_rounded_to_their_groups_steps():
    weight = torch.tensor([[7.0, 2.4, -0.7, 0.26], [0.0, 0.0, 14.0, -5.2]])
    expected = torch.tensor([[7.0, 2.0, -0.7, 0.3], [0.0, 0.0, 14.0, -6.0]])
    torch.testing.assert_close(detection.rounded(weight, 4, 2), expected)
