"""`make gpu-rehearsal`: the network's launches, in the CUDA flavour, on the null GPU.

Every value that a kernel computes is zero here, so these tests look at what ran and at
the shape of each reply, never at a number in it.
"""

import pytest

from tests.nullgpu.models import DEEPSEEK, GLM, MINIMAX
from tests.nullgpu.server import NullServer
from tests.replay import network

# A model, a number of devices, and a preset's flags.
CASES = {
    "minimax": (MINIMAX, 1, "--moe-backend=triton --attention-backend=FLASH_ATTN"),
    "deepseek": (DEEPSEEK, 1, ""),
    "glm": (GLM, 1, ""),
}
PREFILL = {"seq_len": 1024, "k_dim": 12}
DECODE = {"scheme": "decode", "seq_len": 256, "max_tokens": 256}
NONCES = [0, 1, 2, 3, 4]


@pytest.fixture(scope="module", params=CASES)
def server(request):
    model, num_devices, flags = CASES[request.param]
    with NullServer(model, *flags.split(), num_devices=num_devices) as running:
        yield running


def test_start(server):
    assert "PoC runs on GPUModelRunner with Triton kernels" in server.log
    assert server.card.counts().captures


def test_prefill_scheme(server):
    artifacts = server.generate(NONCES, **PREFILL)
    assert [artifact["nonce"] for artifact in artifacts] == NONCES


def test_decode_scheme(server):
    artifacts = server.generate(NONCES, **DECODE)
    assert [len(each["k_points_steps"]) for each in artifacts] == [257] * len(NONCES)


def test_chat_and_replay(server):
    body = network.chat(server)
    before = server.card.counts()
    choice = network.answer(server, body)
    assert len(network.positions(choice)) == body["max_tokens"]
    assert (server.card.counts() - before).replays >= body["max_tokens"] - 1
    assert network.replay(server, body, choice)["token_ids"] == choice["token_ids"]
