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
    # PoC's step, chat's step, and the largest decode graph. DeepSeek's cache needs room
    # for each token in flight, which four H100s lack at 32,768.
    steps = (32_768, 16_384, 32_768)
    assert list(chosen.values()) == [[step, 8192, 1024] for step in steps]
