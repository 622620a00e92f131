"""Reference figures."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PRIMITIVES = json.loads((ROOT / "tests/data/primitives.json").read_text())
SMOLLM2 = json.loads((ROOT / "tests/data/prefill-smollm2.json").read_text())
TOLERANCE = 0.002


def gpu_recording(name):
    """Other people's artifacts, which their licences keep out of this repository."""
    path = ROOT.parent / "shared/data/gpu" / name
    if not path.exists():
        pytest.skip(f"the recording from real GPUs is not at {path}")
    return json.loads(path.read_text())
