"""Perturbation and members through `vllm.LLM`."""

import os
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch

from examples import in_process
from tests.perturb import low_rank
from tests.perturb.client import PROMPT
from vllm import LLM, SamplingParams
from vllm.config.perturb import PerturbConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.perturb.errors import BadInput, Failure, Refusal
from vllm.perturb.local import LocalWeights

pytestmark = pytest.mark.slow

A, NAME = {"seed": 7, "sigma": 0.004, "rank": 2}, "base@seed=7,sigma=0.004"
B = {"seed": 2**64 - 1, "sigma": 0.002, "rank": 2, "negate": True}
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
_ENV = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with patch.dict(os.environ, _ENV):
        made = LLM(
            tiny_model("qwen3"),
            perturb_config=PerturbConfig(members=8, rank=2),
            dtype="float32",
            enforce_eager=True,
            block_size=32,
            max_model_len=128,
            max_num_seqs=16,
            max_num_batched_tokens=256,
            kv_cache_memory_bytes=64 << 20,
            distributed_executor_backend="uni",
        )
    yield made
    made.llm_engine.engine_core.shutdown()


@pytest.fixture
def weights(llm):
    yield LocalWeights.of(llm)
    assert LocalWeights.of(llm).resume("default")["weight_version"] == "default"


@pytest.fixture
def assert_serves(llm, weights, tmp_path_factory):
    def check(terms_by_name):
        """All in one batch, with a prompt that the prefix cache keeps."""
        members = weights.members(terms_by_name)
        outputs = llm.generate([PROMPT] * len(members), GREEDY, lora_request=members)
        for terms, output in zip(terms_by_name.values(), outputs, strict=True):
            [answer] = output.outputs
            ours = [next(iter(row.values())).logprob for row in answer.logprobs]
            ids, folder = [*PROMPT, *answer.token_ids], tmp_path_factory.mktemp("m")
            merged = low_rank.logprobs(llm.model_config.model, terms, ids, folder / "m")
            assert (torch.tensor(ours) - merged[-4:]).abs().max() < 1e-4, terms

    return check


def test_members_lists_and_commits_give_their_merged_weights(weights, assert_serves):
    assert_serves({"base": [], NAME: [A], f"{NAME},negate": [A | {"negate": True}]})
    weights.put([B])
    assert_serves({"base": [B], NAME: [B, A]})
    weights.store_base()
    stored = weights.version()["weight_version"]
    version = weights.commit({NAME: -0.5}, if_version=stored)["weight_version"]
    committed = [B, A | {"sigma": 0.002, "negate": True}]
    assert_serves({"base": committed})

    recipe = weights.recipe()
    assert weights.journal()["runs"][0]["base_version"] == version
    weights.resume(stored)
    assert_serves({"base": [B]})
    assert weights.put_recipe(recipe)["weight_version"] == version
    assert_serves({"base": committed})


def test_what_would_go_wrong_is_refused(llm, weights):
    with pytest.raises(BadInput, match="is no member"):
        weights.members(["other@seed=1,sigma=1"])
    with pytest.raises(BadInput, match="it must be 2"):
        weights.commit(terms=[A | {"rank": 1}])
    with pytest.raises(Refusal, match="not 'stale'"):
        weights.commit({NAME: 1}, if_version="stale")
    # A real adapter would stop the worker.
    with pytest.raises(VLLMValidationError, match="no member's name"):
        llm.generate([PROMPT], GREEDY, lora_request=LoRARequest("a", 1, "/adapter"))
    assert len(llm.llm_engine.list_loras()) == 0
    llm.enqueue([PROMPT], GREEDY)
    with pytest.raises(Refusal, match="1 requests are unfinished"):
        weights.put([A])
    assert len(llm.wait_for_completion()) == 1


def test_nothing_runs_on_half_switched_weights(llm, weights, assert_serves):
    core = llm.llm_engine.engine_core
    with (
        patch.object(core, "reset_encoder_cache", side_effect=OSError),
        pytest.raises(Failure, match="undoing it failed too"),
    ):
        weights.put([A])
    with pytest.raises(Refusal, match="could not be undone"):
        llm.generate([PROMPT], GREEDY)
    weights.put([])
    assert_serves({"base": []})


def test_the_example_learns(llm, weights):
    curve = in_process.train(llm, generations=2)
    assert all(before < after for before, after in pairwise(curve))
    assert weights.version()["num_commits"] == 2
    assert len(llm.llm_engine._lora_adapters) == 0
