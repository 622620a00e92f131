import sys

import pytest
import torch

from benchmarks import answers, audit, audit_logs, detection
from tests.support.data import ROOT


@pytest.mark.slow
def test_the_manual_has_the_table_that_the_recordings_give(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["detection", f"--plots={tmp_path}"])
    monkeypatch.setattr(detection, "Server", None)  # The recordings are complete.
    detection.main()
    tables = capsys.readouterr().out.strip().split("\n\n")
    manual = (ROOT / "docs/detection.md").read_text()
    assert len(tables) == 3
    assert tables[0] in manual
    assert "| block-3 | 0.074 | 0.037 | 0.089 | 1.780 | 1 of 64 | no |" in tables[1]
    assert "| int8 | 0.06 | 0.47 | 549 |" in tables[2]
    assert "| int4 and base | 0.19 | 0.1 | 5 |" in tables[2]
    assert sorted(p.name for p in tmp_path.iterdir() if f"({p.name})" in manual) == [
        "calibration.png",
        "detection.png",
    ]


def test_weights_are_rounded_to_their_groups_steps():
    weight = torch.tensor([[7.0, 2.4, -0.7, 0.26], [0.0, 0.0, 14.0, -5.2]])
    expected = torch.tensor([[7.0, 2.0, -0.7, 0.3], [0.0, 0.0, 14.0, -6.0]])
    torch.testing.assert_close(detection.rounded(weight, 4, 2), expected)


@pytest.mark.slow
def test_the_manual_has_the_audits_table_too(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["audit", f"--plots={tmp_path}"])
    monkeypatch.setattr(answers, "Server", None)
    audit.main()
    tables = capsys.readouterr().out.strip().split("\n\n")
    manual = (ROOT / "docs/detection.md").read_text()
    assert len(tables) == 2
    assert tables[0] in manual
    assert (tmp_path / "audit.png").exists()


def test_the_recorded_logs_give_the_manuals_verdicts(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["audit_logs"])
    monkeypatch.setattr(answers, "Server", None)
    audit_logs.main()
    rows = capsys.readouterr().out.splitlines()
    honest = [row.split(" | ")[1] for row in rows if row.startswith("| honest")]
    assert honest == ["0 of 32"] * 3 + ["0 of 16"]
    assert sum(row.endswith("| 32 of 32 | 0 | fraud | 0 of 32 |") for row in rows) == 8


def test_similarity_extends_the_executors_list_and_forgives_short_answers():
    def reply(**top):
        entries = [{"token": token, "logprob": value} for token, value in top.items()]
        content = [{"top_logprobs": entries}] * 200
        return {"choices": [{"logprobs": {"content": content}}]}

    # The executor's list falls by 1, so "c" counts as -3, which is 1/6 from -6.
    found = answers.similarities(reply(a=-1, b=-2), reply(a=-1, c=-6))
    assert found[[49, 99, 199]] == pytest.approx([1 - 1 / 24, 1 - 1 / 12, 1 - 1 / 12])
