"""Reference figures."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PRIMITIVES = json.loads((ROOT / "tests/data/primitives.json").read_text())
SMOLLM2 = json.loads((ROOT / "tests/data/prefill-smollm2.json").read_text())
TOLERANCE = 0.002


def gpu_recording_path(name):
    """Recordings under the Gonka License cannot be kept here, so their tests skip."""
    for folder in (ROOT / "tests/data/gpu", ROOT.parent / "shared/data/gpu"):
        if (folder / name).exists():
            return folder / name
    pytest.skip(f"{name}, a recording under the Gonka License, is not in {folder}")


def gpu_recording(name):
    return json.loads(gpu_recording_path(name).read_text())
