import os
import subprocess
import sys

from tests.nullgpu.card import Card
from tests.support.data import ROOT


def test_the_null_gpu_does_and_catches_what_it_claims(tmp_path):
    """Only a new process can be put on the card, so these tests run in one."""
    card = Card(num_devices=2)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/nullgpu/on_card.py"],
        cwd=ROOT,
        env=os.environ | card.env | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # The report reaches across processes.
    assert card.counts().replays == 3
