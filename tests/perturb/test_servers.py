"""What needs a server of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.perturb import checkpoints, low_rank
from tests.perturb.client import PROMPT, checksums, put, put_recipe, recipe_of
from tests.perturb.members import assert_match_merged, sample
from tests.support import tiny_models
from tests.support.server import (
    FORKED,
    INSPECTED,
    INTERPRETED,
    LOGS_IMPORTS,
    ONE_PROCESS,
    SHARED_NODE,
    SPAWNED,
    Server,
)
from vllm.perturb.export import cli

pytestmark = pytest.mark.slow

A, B = {"seed": 1, "sigma": 0.03}, {"seed": 2, "sigma": 0.01, "negate": True}
BFLOAT16 = "--dtype=bfloat16"


@pytest.fixture(scope="module")
def mixed(tiny_model, tmp_path_factory):
    """A bfloat16 model, some of whose layers are FP8, with perturbation alone on."""
    folder = tmp_path_factory.mktemp("mixed") / "model"
    model = checkpoints.quantise(tiny_model("qwen3"), folder)
    env = INSPECTED | ONE_PROCESS | LOGS_IMPORTS
    flags = ["--enable-perturb", "--perturb-exclude", "*.q_norm.*", BFLOAT16]
    with Server(model, *flags, env=env) as server:
        yield server


def test_poc_is_not_imported(mixed):
    imported = {line.rpartition("|")[2].strip() for line in mixed.log.splitlines()}
    assert "vllm.perturb.weights.loader" in imported
    assert not [name for name in imported if name.startswith("vllm.poc")]


def test_a_hundred_cycles_leave_every_bit_as_it_was(mixed):
    base = checksums(mixed)
    for seed in range(100):
        term = {"seed": seed, "sigma": 0.02}
        assert mixed.ok("/perturb", term)["changed_share"] > 0.9
        mixed.ok("/restore", term) if seed % 2 else mixed.ok("/reset")
        assert checksums(mixed) == base


def test_a_stored_base_commits_and_a_list_export_to_the_same_model(mixed, tmp_path):
    put(mixed, [A])
    assert mixed.ok("/store_base")["changed_share"] > 0.9
    stored = checksums(mixed)
    assert mixed.get("/perturbation").json() == []
    assert mixed.post("/restore", A).status_code == 409
    mixed.ok("/perturb", B)
    mixed.ok("/reset")
    assert checksums(mixed) == stored
    for seed in range(3):
        mixed.ok("/commit", {"terms": [{"seed": seed, "sigma": 0.001, "rank": 1}]})
    stored = checksums(mixed)
    mixed.ok("/perturb", B)
    recipe = mixed.get("/perturbation/recipe").text
    weights, tokens = checksums(mixed), mixed.greedy(PROMPT, 16)
    mixed.ok("/reset")
    assert checksums(mixed) == stored != weights

    output, program = tmp_path / "exported", Path(sys.executable).with_name("vllm")
    done = subprocess.run(
        [program, "perturb", "export", mixed.model, output, "--state=-"],
        input=recipe,
        env=os.environ | FORKED | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((output / "config.json").read_text())["dtype"] == "bfloat16"
    with Server(str(output), BFLOAT16, env=INSPECTED | ONE_PROCESS) as exported:
        assert exported.greedy(PROMPT, 16) == tokens
        assert checksums(exported) == weights


def test_two_ranks_serve_the_same_model_as_one(server, tiny_model, tmp_path):
    """The oracle holds whole tensors, and the ranks each hold half of every expert."""
    model, terms = tiny_model("minimax_m2"), [A, B]
    flags = ["--enable-perturb", "--perturb-members=2", "--perturb-rank=2"]
    flags.append("--perturb-snapshot-seconds=0")
    flags.append("--tensor-parallel-size=2")
    with Server(model, *flags, env=INSPECTED | SPAWNED) as two:
        base, start, unperturbed = (
            checksums(two),
            recipe_of(two),
            two.greedy(PROMPT, 16),
        )
        assert put(two, terms)["weight_version"] == put(server, terms)["weight_version"]
        tensors = checkpoints.perturbed(
            checkpoints.read(model), [(1, 0.03), (2, -0.01)]
        )
        whole = checkpoints.rewrite(model, tmp_path / "whole", tensors)
        ids, logprobs = sample(two, None, PROMPT, 16)
        assert ids[-16:] != unperturbed
        expected = low_rank.logprobs(whole, [], ids, tmp_path / "same")[-16:]
        assert (logprobs - expected).abs().max() < 1e-4
        two.ok("/reset")
        assert checksums(two) == base

        members = [{"seed": seed, "sigma": 0.004, "rank": 2} for seed in range(3)]
        assert_match_merged(two, [*members, None], PROMPT[:12], 4, tmp_path)
        version = two.ok("/commit", {"terms": members})["weight_version"]
        put_recipe(two, start)
        # Each rank takes its own share back from the snapshot.
        assert len([*two.log_path.parent.rglob("*.weights")]) == 2
        two.ok("/perturbation/resume", {"base_version": version})
        output = tmp_path / "exported"
        assert cli.main(["export", model, str(output), f"--server={two.url}"]) == 0
        merged = low_rank.merged(checkpoints.read(model), members)
        torch.testing.assert_close(checkpoints.read(output), merged, rtol=0, atol=1e-7)
        put_recipe(two, start)
        assert checksums(two) == base


def test_experts_meet_the_members_of_other_replicas(tiny_model, tmp_path):
    flags = ["--enable-perturb", "--perturb-members=2", "--api-server-count=1"]
    flags += ["--data-parallel-size=2", "--enable-expert-parallel"]
    members = [{"seed": seed, "sigma": 0.004, "rank": 1} for seed in range(3)]
    with Server(tiny_model("minimax_m2"), *flags, env=SHARED_NODE) as server:
        assert_match_merged(server, [*members, None], PROMPT[:12], 4, tmp_path / "all")
        # The first replica is idle, but holds half of the experts.
        server.headers["X-data-parallel-rank"] = "1"
        assert_match_merged(server, members[:1], PROMPT[:12], 4, tmp_path / "one")


def test_the_gpu_runner_serves_members_of_a_model_that_takes_images(
    tiny_model, tmp_path
):
    model = checkpoints.with_its_tower(tiny_model("llava"), tmp_path / "model")
    tokenizer = tiny_models.tokenizer()
    image = tokenizer.convert_ids_to_tokens(255)
    tokenizer.add_tokens([image], special_tokens=True)
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size=28, crop_size=28),
        tokenizer,
        patch_size=14,
        image_token=image,
    ).save_pretrained(model)
    flags = ["--enable-perturb", "--perturb-members=1", "--max-model-len=32"]
    flags += ["--max-num-batched-tokens=32"]
    env = INTERPRETED | ONE_PROCESS | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(str(model), *flags, env=env) as server:
        base, moved, again = (
            sample(server, term, PROMPT[:4], 1, echo=True)[1]
            for term in (None, A, None)
        )
        assert (base - moved).abs().max() > 0.01
        assert torch.equal(base, again)

        adapter = {"lora_name": "policy", "lora_path": str(tmp_path)}
        reply = server.post("/v1/load_lora_adapter", adapter)
        assert "--perturb-members takes no LoRA adapters" in reply.text
