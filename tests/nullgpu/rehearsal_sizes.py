"""Part of `make gpu-rehearsal` that starts no server: what the profile chooses."""

import json
import os
import subprocess
import sys

from tests.nullgpu.card import Card


def test_each_model_gets_large_steps_and_a_graph_for_every_batch():
    card = Card(8)
    env = os.environ | card.env | {"VLLM_POC_PROFILE": "gonka", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "tests.nullgpu.sizes"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    chosen = json.loads(done.stdout.splitlines()[-1])
    # PoC's step, chat's step, and the largest decode graph.
    assert list(chosen.values()) == [[32_768, 8192, 1024]] * 3
