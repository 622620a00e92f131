"""What one request leaves behind, in the KV cache or the compiler, costs no other."""

from types import SimpleNamespace

import pytest
import torch
from numpy import isfinite

from tests.support import checks, tiny_models
from tests.support.client import POW
from tests.support.oracle import Oracle, vector
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, Server
from vllm.guards import stale_nans

CLEARING = "KV blocks are now cleared"
# So few that every block is used again.
BLOCKS = ["--block-size=32", "--num-gpu-blocks-override=80"]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("nan") / "model"
    model = tiny_models.with_nan(tiny_model("qwen3"), path, tiny_models.EMBEDDINGS, 255)
    args = ["--enable-poc", "--worker-cls=tests.support.workers.CountingWorker"]
    args.append("--enable-tinker")
    with Server(model, *args, *BLOCKS, env=INSPECTED | ONE_PROCESS) as running:
        yield running


@pytest.mark.parametrize(
    ("starts", "row", "expected"),
    [
        ([0, 3, 4, 6], 1, [1, 0, 0]),
        ([0, 3, 4, 6], 6, [0, 0, 0]),
        ([0, 1, 2], 1, [0, 1]),
    ],
    ids=["mid-prompt", "padding", "decoding"],
)
def test_one_nan_anywhere_in_a_requests_states_flags_it(starts, row, expected):
    """An FP8 layer clamps its input, so NaN need not spread to the last position."""
    hidden, output = torch.zeros(8, 2, 16), SimpleNamespace(num_nans=None)
    hidden[row, 1, 9] = torch.nan
    sizes = {"num_reqs": len(expected), "num_tokens": starts[-1]}
    batch = SimpleNamespace(query_start_loc=torch.tensor(starts), **sizes)
    stale_nans.flag(output, hidden, batch)
    assert output.num_nans.tolist() == expected


def test_chat_that_meets_nan_spoils_neither_chat_nor_nonces(server):
    oracle = Oracle(server.model)
    assert server.greedy(checks.PROMPT, 4) == oracle.greedy(checks.PROMPT, 4)
    assert CLEARING not in server.log
    checks.assert_chats_nan_stays_its_own(server, oracle, 255)
    assert CLEARING in server.log

    # The prefix cache offered none of those prompts' blocks, and works again now.
    assert server.metric("vllm:prefix_cache_hits_total") == 0
    server.greedy(checks.long_prompt(257), 1)
    assert server.metric("vllm:prefix_cache_hits_total") == 256


TEXT = "aí"  # Its last byte is the token 255.
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2}
SAMPLE = {"prompt": {"chunks": [{"tokens": [9, 255, 9]}]}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": TEXT, "n": 2}),
        ("/v1/completions", {"prompt": TEXT, "echo": True, "logprobs": 0}),
        ("/v1/chat/completions", CHAT | {"logprobs": True}),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": TEXT}),
        ("/inference/v1/generate", {"token_ids": [255], "sampling_params": {}}),
        ("/sample", SAMPLE | {"prompt_logprobs": True}),
    ],
)
def test_every_route_says_that_the_model_gave_nan(server, path, body):
    body = body | {"model": server.model}
    reply = server.post(path, body)
    assert (reply.status_code, "The model gave NaN" in reply.text) == (500, True)
    if path != "/sample":
        assert "The model gave NaN" in server.post(path, body | {"stream": True}).text


def test_an_eager_server_compiles_nothing(server):
    checks.ask_every_kind_of_sampling(server)
    assert server.rpc("num_compilations") == {"frames": 0}


@pytest.mark.slow
def test_nonces_that_meet_nan_spoil_no_later_ones(tiny_model, tmp_path):
    """On the GPU runner. A nonce is NaN if a token of it reaches one expert."""
    name = "model.layers.2.mlp.experts.3.down_proj.weight"
    model = tiny_models.with_nan(tiny_model("qwen3_moe"), tmp_path / "model", name)
    args = ["--max-model-len=128", "--num-gpu-blocks-override=9"]
    args += ["--enable-poc", "--poc-step-tokens=32"]
    with Server(model, *BLOCKS, *args, env=INTERPRETED | ONE_PROCESS) as server:
        long = server.body(nonces=[*range(4)], seq_len=32, wait=True)
        assert server.post(f"{POW}/generate", long).status_code == 503
        short = {"block_hash": "block", "public_key": "key", "seq_len": 2}
        expected = Oracle(model).artifacts(range(12), **short)
        finite = [a["nonce"] for a in expected if isfinite(vector(a)).all()]
        assert 0 < len(finite) < 12
        assert [a["nonce"] for a in server.generate(range(12), **short)] == finite


@pytest.mark.slow
def test_a_perturbation_that_overflowed_spoils_nothing_once_undone(tiny_model):
    flags = ["--enable-poc", "--enable-perturb", "--dtype=float16"]
    flags += ["--num-gpu-blocks-override=33"]
    with Server(tiny_model("qwen3"), *BLOCKS, *flags, env=ONE_PROCESS) as server:

        def results():
            return server.greedy(checks.PROMPT, 4), server.generate([0], seq_len=2)

        fresh = results()
        server.ok("/perturb", {"seed": 1, "sigma": 1000})
        body = server.completion(checks.long_prompt(1020), 1)  # It takes every block.
        assert "gave NaN" in server.post("/v1/completions", body).text
        assert CLEARING in server.log
        server.ok("/reset")
        assert results() == fresh
