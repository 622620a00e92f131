"""What must hold on every engine configuration."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import CHALLENGE
from tests.support.data import TOLERANCE
from tests.support.oracle import worst_distance
from tests.support.receiver import wait_until

PROMPT = [5, 17, 99, 3, 250, 41, 8]
# Float32 margins of two engines differ by this at most.
MARGIN_TOLERANCE = 1e-4
# What the network asks for in each scheme, and a context that holds it.
NETWORK_PREFILL = {"seq_len": 1024}
NETWORK_DECODE = {"seq_len": 256, "max_tokens": 256}
NETWORK_CONTEXT = "--max-model-len=1280"


def assert_matches_oracle(server, oracle, nonces, tolerance=TOLERANCE, **challenge):
    expected = oracle.artifacts(nonces, **CHALLENGE | challenge)
    assert worst_distance(server.generate(nonces, **challenge), expected) < tolerance


def assert_mines_beside_chat(server, oracle, receiver, num_chats=6, num_tokens=6):
    """Neither side changes the other's results, and both make progress."""
    prompts = [[*PROMPT, index] for index in range(num_chats)]
    expected = [oracle.greedy(prompt, num_tokens) for prompt in prompts]
    assert len({token for tokens in expected for token in tokens}) > 2
    with (
        server.mining(url=receiver.url, batch_size=0),
        ThreadPoolExecutor(num_chats) as pool,
    ):
        wait_until(server.num_mined, 300)
        answers = list(
            pool.map(lambda prompt: server.greedy(prompt, num_tokens), prompts)
        )
        after_chat = server.num_mined()
        wait_until(lambda: server.num_mined() > after_chat + 2, 300)
    assert answers == expected
    wait_until(lambda: len(receiver.artifacts()) > after_chat + 2)
    mined = receiver.artifacts()
    mined = mined[:: len(mined) // 50 + 1]
    reference = oracle.artifacts([artifact["nonce"] for artifact in mined], **CHALLENGE)
    assert worst_distance(mined, reference) < TOLERANCE


def assert_survives_preemption(server, oracle, seq_len, num_slots=4):
    """Chat that needs every slot arrives while a nonce is partly computed."""
    prompts = [[*PROMPT, index] for index in range(num_slots)]
    answers = [oracle.greedy(prompt, 8) for prompt in prompts]
    preemptions = server.metric("vllm:poc_preemptions_total")
    for nonce in range(20):  # On a quick model, chat can come too late.
        steps = server.metric("vllm:poc_steps_total")
        request_id = server.enqueue([nonce], seq_len=seq_len)
        wait_until(lambda n=steps: server.metric("vllm:poc_steps_total") > n, 300)
        reply = server.ok("/v1/completions", server.completion(prompts, 8))
        assert [choice["token_ids"] for choice in reply["choices"]] == answers
        artifacts = server.result(request_id)["artifacts"]
        expected = oracle.artifacts([nonce], **CHALLENGE | {"seq_len": seq_len})
        assert worst_distance(artifacts, expected) < TOLERANCE
        if server.metric("vllm:poc_preemptions_total") > preemptions:
            return
    raise AssertionError("chat never preempted a nonce")


def assert_chains_are_the_oracles(oracle, artifacts, **challenge):
    """By their margins, since a near-tie may rightly send two chains apart."""
    assert artifacts
    for artifact in artifacts:
        points = artifact["k_points_steps"]
        assert (len(points), artifact["vector_b64"]) == (
            challenge["max_tokens"] + 1,
            "",
        )
        _, margins = oracle.chain(
            artifact["nonce"], **CHALLENGE | challenge, claimed=points
        )
        assert max(margins) < MARGIN_TOLERANCE


def forged(artifacts):
    """With one point changed mid-chain in each."""
    changed = [a | {"k_points_steps": [*a["k_points_steps"]]} for a in artifacts]
    for artifact in changed:
        points = artifact["k_points_steps"]
        points[len(points) // 2] = (points[len(points) // 2] + 5) % 16
    return changed


def assert_decodes_like_the_oracle(server, oracle, nonces, **challenge):
    """Mining, and the margins of a forgery in one pass and step by step."""
    mined = server.generate(nonces, decode=True, **challenge)
    assert [artifact["nonce"] for artifact in mined] == list(nonces)
    assert_chains_are_the_oracles(oracle, mined, **challenge)

    fake = forged(mined)
    expected = [
        oracle.chain(a["nonce"], **CHALLENGE | challenge, claimed=a["k_points_steps"])[
            1
        ]
        for a in fake
    ]
    # At its own margin, the first nonce is doubtful, and runs again step by step.
    for threshold, num_runs in [(1.5, len(fake)), (max(expected[0]), len(fake) + 1)]:
        before = server.metric("vllm:poc_nonces_total")
        test = {"dist_threshold": threshold}
        verdict = server.validate(fake, decode=True, stat_test=test, **challenge)
        assert server.metric("vllm:poc_nonces_total") - before >= num_runs
        for evidence, margins in zip(verdict["per_nonce"], expected, strict=True):
            worst = pytest.approx(max(margins), abs=MARGIN_TOLERANCE)
            assert evidence["mismatch_margin_max"] == worst
            assert evidence["n_sphere_mismatches"] == sum(m > 0 for m in margins) > 0


def assert_chain_survives_preemption(server, oracle, max_tokens, num_slots=4):
    """Chat that needs every slot arrives while a nonce is decoding."""
    prompts = [[*PROMPT, index] for index in range(num_slots)]
    answers = [oracle.greedy(prompt, 3) for prompt in prompts]
    preemptions = server.metric("vllm:poc_preemptions_total")
    challenge = {"seq_len": 5, "max_tokens": max_tokens}
    for nonce in range(20):  # On a quick model, chat can come too late.
        steps = server.metric("vllm:poc_steps_total")
        request_id = server.enqueue([nonce], decode=True, **challenge)
        wait_until(lambda n=steps: server.metric("vllm:poc_steps_total") > n + 2, 300)
        reply = server.ok("/v1/completions", server.completion(prompts, 3))
        assert [choice["token_ids"] for choice in reply["choices"]] == answers
        artifacts = server.result(request_id)["artifacts"]
        assert_chains_are_the_oracles(oracle, artifacts, **challenge)
        if server.metric("vllm:poc_preemptions_total") > preemptions:
            return
    raise AssertionError("chat never preempted a nonce")


def long_prompt(length):
    """Of tokens from 3 to 202."""
    return [3 + (7 * index + index // 200) % 200 for index in range(length)]


def assert_right_past_block_and_chunk_sizes(server, oracle):
    """Both schemes and chat, across a KV block, a scan's chunk and a window."""
    assert_matches_oracle(server, oracle, [7], seq_len=600)
    # Its steps cross position 256, where a block ends.
    assert_decodes_like_the_oracle(server, oracle, [7], seq_len=253, max_tokens=6)
    # The later ones start from blocks or states that the prefix cache kept.
    for prompt in map(long_prompt, (300, 600, 300)):
        assert server.greedy(prompt, 3) == oracle.greedy(prompt, 3)


def assert_right_at_the_networks_sizes(server, oracle):
    assert_matches_oracle(server, oracle, [0, 1], **NETWORK_PREFILL)
    # Queued, since under the interpreter it can outlast a request's timeout.
    request_id = server.enqueue([0], decode=True, **NETWORK_DECODE)
    wait_until(lambda: server.poll(request_id)["status"] != "queued", 300)
    wait_until(lambda: server.poll(request_id)["status"] != "running", 1200)
    [mined] = server.poll(request_id)["artifacts"]
    assert_chains_are_the_oracles(oracle, [mined], **NETWORK_DECODE)
    assert len(set(mined["k_points_steps"])) == 16
    # A validator takes all 512 positions in one pass.
    test = {"dist_threshold": 1.5}
    verdict = server.validate([mined], decode=True, stat_test=test, **NETWORK_DECODE)
    assert verdict["per_nonce"][0]["mismatch_margin_max"] < MARGIN_TOLERANCE


def ask_every_kind_of_sampling(server):
    """Alone and in a batch, since a compiler treats a size of one apart."""
    kinds = [
        {"logprobs": 0},
        {"logprobs": 5, "prompt_logprobs": 2},
        {"temperature": 0.7, "min_p": 0.1, "top_p": 0.9, "top_k": 9, "seed": 1},
        {"repetition_penalty": 1.1, "logit_bias": {"5": 1}, "min_tokens": 1},
        {"structured_outputs": {"regex": "[a-z]{9}"}},
    ]
    for fields in kinds:
        for prompts in ([PROMPT[:1]], [PROMPT] * 3):
            server.ok("/v1/completions", server.completion(prompts, 2, **fields))


def assert_chats_nan_stays_its_own(server, oracle, nan_token):
    """The prompts that meet NaN go on to fill the cache of a small server."""
    nonces, finite = range(6), long_prompt(257)
    for index in range(4):
        prompt = [*finite, nan_token, *long_prompt(200 + index)]
        body = server.completion(prompt, 1, cache_salt=str(index) if index else None)
        reply = server.post("/v1/completions", body)
        assert (reply.status_code, "gave NaN" in reply.text) == (500, True)
    for prompt in (finite, PROMPT, PROMPT[:1]):
        assert server.greedy(prompt, 4) == oracle.greedy(prompt, 4)
    for seq_len in (1, 2, 33):
        assert_matches_oracle(server, oracle, nonces, seq_len=seq_len)
