import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.poc.cli.conftest import encoded
from tests.support.client import POW
from tests.support.receiver import wait_until
from vllm.poc import artifacts, seeds


@pytest.fixture
def honest(node):
    return node.generate(range(100))


@pytest.fixture(autouse=True)
def seeded_entropy(monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.Random(1).getrandbits)


def forged(found, nonces):
    vectors = artifacts.decode([artifact["vector_b64"] for artifact in found], 12)
    return encoded(vectors + np.isin(range(len(found)), nonces)[:, None] / 12**0.5)


def test_jobs_add_up_to_the_verdict_that_the_server_gives(
    poc, node, launched, honest, save
):
    claimed = forged(honest, [3, 40, 99])
    claimed[7]["vector_b64"] = "not base64"
    node.engine.non_finite.add(seeds.pick_seed("block", "key", 50, 12))
    path = save("file", claimed, model="model", dtype="float32")
    run = poc("validate", path, "--json", on=launched(dtype="float32"))
    expected = node.validate(claimed)
    del expected["status"], expected["request_id"]
    assert expected.items() <= run.json.items()
    assert (run.code, run.json["excluded_nonces"]) == (2, [50])
    one = pytest.approx(1, abs=0.01)
    assert run.json["mismatch_distances"] == {"3": one, "7": None, "40": one, "99": one}
    run = poc("validate", path, "--p-mismatch=0.1", on=node)
    assert (run.code, "7 (malformed)" in run.out) == (0, True)
    run = poc("validate", path, "--dist-threshold=1.1", "--json", on=node)
    assert run.json["mismatch_nonces"] == [7]


@pytest.mark.parametrize("scheme", [[], ["--decode", "--max-tokens=3"]], ids=str)
def test_a_job_without_a_finite_nonce_loses_no_verdict(poc, serve, scheme):
    node = serve(hidden_size=256)
    mine = ["mine", "--model=model", "--seq-len=24", "--no-round", *scheme]
    mine += ["--block-hash=block", "--public-key=key", "--count=9", "-o"]
    poc(*mine, "file", on=node)
    node.engine.held, last = True, node.body(nonces=[8])
    if scheme:
        last["params"] |= {"decode": True, "max_tokens": 3}
    node.ok(f"{POW}/generate", last)
    [request] = wait_until(lambda: [*node.engine.requests.values()])
    node.engine.non_finite.add(request.poc.pick_seed)
    node.engine.held = False

    run = poc("validate", "file", "--json", on=node)
    assert (run.code, run.json["n_total"], run.json["excluded_nonces"]) == (0, 8, [8])
    assert poc(*mine, "again", "--json", on=node).json["n_artifacts"] == 8


def test_trajectories_need_no_k_dim_of_ours(poc, serve):
    pinned = serve(hidden_size=256, k_dim=8)
    flags = ["--model=model", "--seq-len=8", "--count=4", "-o", "file"]
    assert poc("mine", *flags, "--decode", "--max-tokens=3", on=pinned).code == 0
    assert json.loads(Path("file").read_text())["scheme"] == "decode"
    run = poc("validate", "file", "--json", on=pinned)
    assert (run.code, run.json["n_total"]) == (0, 4)
    poc("mine", *flags, on=pinned).assert_error("k_dim 8, not 12")


def test_a_sample_is_fresh_and_its_printed_seed_repeats_it(poc, node, honest, save):
    claimed = forged(honest, range(100))

    def sample(found, *flags):
        path = save("file", found, model="model")
        report = poc("validate", path, *flags, "--json", on=node).json
        return report["seed"], report["mismatch_nonces"]

    seed, first = sample(claimed, "--sample=20")
    assert len(first) == 20
    assert sample(claimed[::-1], "--sample=20", f"--seed={seed}") == (seed, first)
    assert sample(claimed, "--sample=20")[1] != first
    assert sample(claimed, "--sample=1000") == (None, [*range(100)])


def test_a_file_that_is_honest_on_one_sample_passes_no_other(poc, node, honest, save):
    known = random.Random(0).sample(range(100), 20)
    path = save("file", forged(honest, [*{*range(100)} - {*known}]), model="model")
    assert poc("validate", path, "--sample=20", "--seed=0", on=node).code == 0
    run = poc("validate", path, "--sample=20", on=node)
    assert run.code == 2
    assert re.search(r"sampled with seed \d+", run.out)


def test_flags_supply_what_a_saved_reply_lacks(poc, node, honest, save):
    path = save("reply", honest, block_hash=None, public_key=None, seq_len=None)
    run = poc("validate", path, "--block-hash=block", on=node)
    run.assert_error("give --public-key, --seq-len")
    flags = ["--block-hash=block", "--public-key=key", "--seq-len=24", "--model=alias"]
    assert poc("validate", path, *flags, "--url", f"{node.url}/v1/").code == 0


def test_a_file_for_another_deployment_gets_no_verdict(poc, serve, honest, save):
    pinned = serve(seq_len=1024)
    run = poc("validate", save("file", honest, model="theirs"), on=pinned)
    run.assert_error("model 'model', not 'theirs'", "seq_len 1024, not 24")


def test_a_servers_failure_is_never_fraud(poc, node, honest, save, faulty):
    path = save("file", honest, model="model")
    proxy = faulty(node, lambda path, body, reply: reply.clear())
    poc("validate", path, on=proxy).assert_error("without 'n_mismatch'")
    node.engine.aborting = True
    poc("validate", path, on=node).assert_error("503", "did not compute")
