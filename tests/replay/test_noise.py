"""Live servers sample a seeded request with the network's noise."""

from types import SimpleNamespace

import pytest
import torch

from tests.replay.network import answer, chat, in_one_batch
from vllm.config.features import Features
from vllm.replay.engine.noise import NetworkNoise


def test_each_seeded_request_of_a_batch_has_its_own_noise(either_runner, sampled):
    settings = [
        {"seed": 2**63 - 1, "temperature": 1.3},
        {"seed": 0, "min_p": 0.1},
        {"temperature": 0},
    ]
    bodies = [
        chat(either_runner, "Hi" * length, ignore_eos=True, **fields)
        for length, fields in enumerate([*settings, {"seed": None}], 1)
    ]
    *choices, _ = in_one_batch(either_runner, bodies)
    for choice, body in zip(choices, bodies, strict=False):
        assert choice["token_ids"] == sampled(body, choice["token_ids"])


def test_unseeded_requests_differ(served):
    body = chat(served, seed=None, temperature=2, max_tokens=16, ignore_eos=True)
    assert answer(served, body)["token_ids"] != answer(served, body)["token_ids"]


@pytest.mark.parametrize("watermark", [None, object()])
def test_a_seed_does_not_take_the_watermark_from_its_batch(monkeypatch, watermark):
    monkeypatch.setattr(NetworkNoise, "_warm_up", lambda *_: None)
    config = SimpleNamespace(
        num_speculative_tokens=2,
        watermark_config=watermark,
        model_config=None,
        features=Features(sampling_noise="philox", self_check="off"),
    )
    sampler = SimpleNamespace(
        req_states=SimpleNamespace(device=torch.device("cpu")),
        sampling_states=SimpleNamespace(any_explicit_seed=lambda _: True),
    )
    assert NetworkNoise(config, sampler).applies([0]) == (watermark is None)
