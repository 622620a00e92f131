"""DeepSeek-V4 and GLM-5.3 against the oracle, on the classes that GPUs run."""

import pytest

from tests.replay.network import REPLAY_FLAGS, assert_replays_and_audits
from tests.support import checks, work
from tests.support.oracle import Oracle
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, SMALL, Server

pytestmark = pytest.mark.slow

SERVE = ["python", "-m", "tests.support.cuda_models.serve", "serve"]
# Steps of this size split a nonce inside a block, a window and a compressed entry.
POC = ["--enable-poc", "--poc-step-tokens=510", "--kv-cache-memory-bytes=512M"]


@pytest.mark.parametrize(
    ("family", "args", "prefill_reflects", "gates"),
    [
        ("deepseek_v4", ["--tokenizer-mode=hf"], True, {"products": 5, "hashed": 3}),
        ("glm5", ["--language-model-only", "--block-size=256"], False, {"products": 2}),
    ],
)
def test_both_schemes_and_chat(tiny_model, family, args, prefill_reflects, gates):
    model = tiny_model(family)
    oracle = Oracle(model)
    assert oracle.prefill_reflects == prefill_reflects
    command = [*SERVE, model, *SMALL, *POC, checks.NETWORK_CONTEXT, *args]
    command += [*REPLAY_FLAGS, work.FLAG]
    env = INTERPRETED | INSPECTED | ONE_PROCESS
    with Server(model, command=command, env=env) as server:
        # Upstream's own Triton kernels, on inputs short enough for the interpreter.
        checks.assert_matches_oracle(server, oracle, [0], seq_len=9)
        chain = {"seq_len": 6, "max_tokens": 2}
        mined = server.generate([0], decode=True, **chain)
        checks.assert_chains_are_the_oracles(oracle, mined, **chain)
        assert all(server.rpc("use_twins").values())

        work.assert_saves_work(
            server, fused=4, reflects_in_prefill=prefill_reflects, **gates
        )
        checks.assert_decodes_like_the_oracle(server, oracle, [1, 2], **chain)
        checks.assert_right_at_the_networks_sizes(server, oracle)
        for prompt in map(checks.long_prompt, (300, 600)):
            assert server.greedy(prompt, 2) == oracle.greedy(prompt, 2)
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert_replays_and_audits(server, "ab" * 255)  # Over two steps.
