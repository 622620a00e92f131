"""What a server measures before it trusts its noise kernels and one pass."""

import asyncio
import math
from types import SimpleNamespace

import pytest
import torch

from tests.replay import network
from tests.support.server import INSPECTED, ONE_PROCESS, Server
from vllm.config.features import Features
from vllm.gonka.models import chat_rules
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput
from vllm.replay import kernels
from vllm.replay.kernels import check, twins
from vllm.replay.service import selfcheck

CPU = torch.device("cpu")
KERNELS = kernels.for_device(CPU)
MINIMAX, GLM = map(chat_rules, ["minimax", "glm"])


def with_fault(name, change):
    def changed(*given):
        return change(getattr(KERNELS, name), *given)

    return SimpleNamespace(**vars(KERNELS) | {name: changed})


def last_row_wrong(draw, *given):
    tokens = draw(*given)
    tokens[-1] += 1
    return tokens


def positions_off_by_one(draw, logits, slots, positions, requests):
    return draw(logits, slots, positions + 1, requests)


def seeds_cut_to_32_bits(exponentials, seeds, *rest):
    return exponentials(seeds % 2**32, *rest)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (KERNELS, KERNELS),
        (with_fault("draw", last_row_wrong), twins),
        (with_fault("draw", positions_off_by_one), twins),
        (with_fault("exponentials", seeds_cut_to_32_bits), twins),
    ],
    ids=["right", "last-row", "positions", "seeds"],
)
def test_wrong_noise_kernels_give_way_to_their_twins(monkeypatch, found, expected):
    monkeypatch.setattr(check, "for_device", lambda _: found)
    monkeypatch.setattr(check, "get_tp_group", lambda: SimpleNamespace(world_size=1))
    config = SimpleNamespace(
        features=Features(),
        model_config=SimpleNamespace(
            get_vocab_size=lambda: 999, head_dtype=torch.bfloat16
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=64),
        num_speculative_tokens=0,
    )
    assert check.right_kernels(config, CPU) is expected


def output(factors):
    """A position's logprobs are -1 to -5 times its factor. The answer's token is 10."""
    rows = [{10 + i: Logprob(-(i + 1) * f) for i in range(5)} for f in factors]
    return CompletionOutput(0, "", [10] * len(rows), None, rows)


def test_the_room_is_that_of_the_models_strictest_rule():
    def taken(factors, model):
        return selfcheck.room_taken([(output([1] * 100), output(factors))], model)

    assert taken([1] * 100, GLM) == 0
    # Logprobs that are 10% apart have the distance 0.1 / 2.1 / 2.
    assert taken([1.1] * 100, MINIMAX) == pytest.approx(0.1 / 4.2 / (1 - 0.922), 1e-4)
    # One position of 100 beyond the ceiling, where GLM may have two.
    assert taken([9] + [1] * 99, GLM) == 0.5
    assert taken([9] + [1] * 99, MINIMAX) == pytest.approx(0.004 / (1 - 0.922), 1e-4)


@pytest.mark.parametrize(
    ("share", "mode"), [(0.33, "one-pass"), (0.34, "stepwise"), (math.nan, "stepwise")]
)
def test_one_pass_must_take_under_a_third_of_the_room(monkeypatch, share, mode):
    engine = SimpleNamespace(
        vllm_config=SimpleNamespace(features=Features()),
        renderer=SimpleNamespace(tokenizer=object()),
        get_supported_tasks=lambda: asyncio.sleep(0, ["generate"]),
    )
    monkeypatch.setattr(selfcheck.stepping, "obstacle", lambda *_: None)
    monkeypatch.setattr(selfcheck, "_measure", lambda _: asyncio.sleep(0, share))
    asyncio.run(selfcheck.choose_mode(engine))
    assert engine.vllm_config.features.replay_mode == mode


@pytest.mark.slow
def test_a_server_whose_one_pass_is_off_steps_its_replays(tiny_model):
    flags = [*network.REPLAY_FLAGS, "--worker-cls=tests.support.workers.SkewedWorker"]
    with Server(tiny_model("qwen3"), *flags, env=INSPECTED | ONE_PROCESS) as server:
        assert "replays run step by step, as one pass takes" in server.log
        assert server.metric("vllm:replay_mode", mode="stepwise") == 1
        assert server.metric("vllm:generation_tokens_total") == 0
        body = network.chat(server, logprobs_mode=network.MODES[0])
        executed = network.answer(server, body)
        network.assert_same(network.replay(server, body, executed), executed)
