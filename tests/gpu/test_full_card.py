"""A host's launch of MiniMax, with as many layers as the card holds.

The other cases give their servers a small, fixed cache. Here the profile and vLLM size
everything, so a step that takes more memory than was set aside for it shows.
"""

import asyncio
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from yarl import URL

from tests.gpu import lifelike
from tests.gpu.launch import PATIENT_SECONDS, KeptServer, side_by_side
from tests.replay import network
from tests.support.checks import NETWORK_PREFILL
from tests.support.receiver import Receiver, wait_until
from vllm.gonka import models
from vllm.poc.cli import replaying
from vllm.poc.cli.client import PocClient

pytestmark = pytest.mark.gpu(case="full-card")

_RULES = models.MODELS["minimax"]
_MAX_LAYERS = 14
# What a layer caches of one whole context, and all that is not a layer's.
_CONTEXT_GIB, _OTHER_GIB = 0.4, 21
_FLAGS = (
    # A host's own, less the parsers, whose packages are too large for the kit.
    *("--max-model-len=180000", "--kv-cache-dtype=fp8", "--scheduling-policy=priority"),
    *lifelike.FLAGS,
    # FlashInfer would take minutes to compile.
    "--attention-backend=FLASH_ATTN",
    # The profile chooses this by a checkpoint's size, and there is no checkpoint.
    "--poc-step-tokens=32768",
)


@pytest.fixture(scope="module")
def server(order):
    room = order.machine.memory_gib - _OTHER_GIB
    fitting = int(room // (lifelike.LAYER_GIB + _CONTEXT_GIB))
    if (num_layers := min(2 if order.machine.is_null else _MAX_LAYERS, fitting)) < 1:
        pytest.skip("the card holds no layer beside a step of 32,768 tokens")
    model, env = lifelike.save(num_layers), {"VLLM_POC_PROFILE": "gonka"}
    kept = KeptServer(order, "full-card.server", model, _FLAGS, env)
    kept.num_layers = num_layers
    with side_by_side(kept):
        yield kept


def test_start(server, found):
    found(f"{server.num_layers} layers")
    server.name_kernels(found)
    for line in re.findall(
        r"GPU KV cache size.*|\w*.?[Ss]elf-check[,: ].*", server.log
    ):
        found(line)


@pytest.mark.parametrize("scheme", ["prefill", "decode"])
def test_a_round(server, order, found, scheme):
    """It fills the steps or the cache, and is then judged as the network would."""
    shape, goal = NETWORK_PREFILL, 8 if order.machine.is_null else 2048
    if scheme == "decode":
        shape = lifelike.decode_shape(order.machine) | {"decode": True}
    with Receiver() as receiver, server.mining(url=receiver.url, **shape):
        wait_until(lambda: len(receiver.artifacts()) >= goal, PATIENT_SECONDS)
        mined = receiver.artifacts()
    sample = random.Random(0).sample(mined, min(goal, models.SAMPLE_SIZE))
    test = {"dist_threshold": _RULES.threshold(scheme == "decode")}
    test |= {"p_mismatch": models.P_MISMATCH}

    def checks(**labels):
        return server.metric("vllm:poc_self_checks_total", scheme=scheme, **labels)

    wait_until(lambda: checks(subject="round"), PATIENT_SECONDS)
    found(f"{scheme}: the plain path agrees", not checks(outcome="failed"))
    for whose, key in [("its own", "key"), ("another key's", "other")]:
        verdict = server.validate(sample, public_key=key, stat_test=test, **shape)
        text = f"{verdict['n_mismatch']} of {len(sample)} mismatch {whose} nonces"
        found(text, verdict["fraud_detected"] == (key == "other"))
    found(f"its path is {server.path(scheme)}", server.path(scheme) == "fast")


def test_replays(server, order, found):
    side = replaying.Side(PocClient(URL(server.url), None), server.model)
    sizes = (2, 4) if order.machine.is_null else (42, 256)
    check = asyncio.run(replaying.check(side, side, _RULES.chat, *sizes))
    found(check.evidence, check.passed)


def test_the_longest_replay_beside_chat(server, order, found):
    rng, length = random.Random(0), 100 if order.machine.is_null else 179_000
    tokens = rng.choices(range(3, lifelike.VOCAB_SIZE), k=length)
    body = network.chat(server, max_tokens=length, top_p=0.95, repetition_penalty=1.1)
    body |= network.enforce(tokens) | {"replay_mode": "one-pass"}
    prompts = [tokens[i : i + 64] for i in range(length // 200 + 1)]
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(server.ok, "/v1/completions", server.completion(prompts, 32))
        replayed = network.answer(server, body)
    assert len(chat.result()["choices"]) == len(prompts)
    found(f"{length:,} tokens are replayed", replayed["token_ids"] == tokens)


def test_health(server, found):
    found(f"{server.metric('vllm:poc_preemptions_total'):.0f} nonces were preempted")
    server.assert_alive()
