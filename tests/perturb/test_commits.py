"""Commits and recipes, on the shared server. Each test ends by rolling it back."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.perturb import checkpoints, low_rank
from tests.perturb.client import PROMPT, checksums, complete, put, put_recipe, recipe_of
from tests.perturb.members import sample
from tests.support.receiver import wait_until
from vllm.perturb.export import cli
from vllm.perturb.state import Recipe

A = {"seed": 7, "sigma": 0.004, "rank": 1}
B = {"seed": 2**64 - 1, "sigma": 0.002, "negate": True, "rank": 1}
WIDE = B | {"rank": 3}
FULL = {"seed": 3, "sigma": 0.003}


@pytest.fixture
def server(server):
    recipe, before = recipe_of(server), checksums(server)
    yield server
    assert put_recipe(server, recipe)["weight_version"] == "default"
    assert checksums(server) == before


def commit(server, terms, **fields):
    return server.ok("/commit", {"terms": terms} | fields)["weight_version"]


def members(name, weight=1):
    return {"members": [{"model": name, "weight": weight}]}


def edited(recipe, **changes):
    return recipe | changes | {"weight_version": None}


def test_a_commit_moves_the_base_under_the_list_and_the_members(server, tmp_path):
    member = A | {"seed": 8}
    sample(server, member, PROMPT, 1)  # Leaves KV that the commit must discard.
    put(server, [WIDE])
    named = {"model": f"base@seed={B['seed']},sigma=0.004,negate", "weight": 0.5}
    reply = server.ok("/commit", {"terms": [A], "members": [named], "if_version": None})
    assert (reply["tensors_touched"], reply["tensors_skipped"]) == (28, 19)
    sizes = {name: t.numel() for name, t in checkpoints.read(server.model).items()}
    moved = sum(size for name, size in sizes.items() if "_proj" in name)
    assert reply["changed_share"] == pytest.approx(moved / sum(sizes.values()))
    assert server.get("/perturbation").json() == [WIDE]
    ids, ours = sample(server, member, PROMPT, 4)
    terms = [A, B, WIDE, member]
    expected = low_rank.logprobs(server.model, terms, ids, tmp_path / "m")
    assert (ours - expected[-4:]).abs().max() < 1e-4
    assert server.ok("/reset")["weight_version"] != "default"
    with pytest.raises(AssertionError, match="perturbed"), server.mining():
        pass


def test_of_two_commits_on_one_version_only_one_lands(server):
    def attempt(term):
        return server.post("/commit", {"terms": [term], "if_version": "default"})

    with ThreadPoolExecutor(2) as pool:
        won, lost = sorted(pool.map(attempt, [A, B]), key=lambda r: r.status_code)
    assert (won.status_code, lost.status_code) == (200, 409)
    version = won.json()["weight_version"]
    assert version in lost.json()["error"]["message"]
    assert len(recipe_of(server)["stored"]) == 1
    assert commit(server, [], if_version=version) == version
    assert commit(server, [A], if_version=version) != version


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([A], "body: Input should be"),
        ({"terms": [A | {"rank": 0}]}, "terms.0.rank"),
        ({"terms": [A | {"rank": 65}]}, "terms.0.rank"),
        ({"terms": [A | {"sigma": -1}]}, "terms.0.sigma"),
        ({"terms": [A], "if-version": "default"}, "if-version"),
        ({"terms": [A] * 32_769}, "32768"),
        ({}, "needs members or terms"),
        ({"terms": [A, WIDE]}, "terms.1.rank: it must be 1"),
        ({"terms": [FULL]}, "terms.0.rank: it must be 1"),
        (members("base@seed=1,sigma=1,rank=2"), "--perturb-rank is 1"),
        (members("other@seed=1,sigma=1"), "no member of this model"),
        (members("base"), "no member of this model"),
        (members("base@seed=1,sigm=1"), "sigm"),
        (members("base@seed=1,sigma=2", -501), "over 1000"),
    ],
)
def test_a_bad_commit_gets_400(served, body, cause):
    reply = served.post("/commit", body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_a_recipe_resumes_a_run_and_rolls_it_back(server):
    def now():
        version = server.get("/weight_info").json()["weight_version"]
        return recipe_of(server), version, checksums(server)

    history = [now()]
    commit(server, [A])
    history.append(now())
    put(server, [WIDE, FULL])
    server.ok("/store_base")
    commit(server, [B])
    commit(server, [A])
    put(server, [FULL])
    history.append(now())
    for place in (1, 2, 0, 2):
        put_recipe(server, history[place][0])
        assert now() == history[place]

    [latest, *_] = server.get("/perturbation/journal").json()["runs"]
    described = server.get("/perturbation/version").json()
    assert latest["base_version"] == described["base_version"]
    assert (latest["num_commits"], described["num_commits"]) == (4, 4)
    server.ok("/perturbation/resume", {"base_version": history[1][1]})
    assert now() == history[1]
    unknown = {"base_version": "perturb-0"}
    assert server.post("/perturbation/resume", unknown).status_code == 409


def test_a_generation_of_16384_members_is_one_commit(server):
    rng = random.Random(0)
    weights = {rng.getrandbits(64): rng.gauss(0, 1e-3) for _ in range(16_384)}
    named = [
        {"model": f"{server.model}@seed={seed},sigma=0.5", "weight": weight}
        for seed, weight in weights.items()
    ]
    server.ok("/commit", {"members": named})
    [stored] = Recipe.model_validate(recipe_of(server)).stored
    assert {term.seed: 2 * term.signed_sigma for term in stored.commit} == weights


def test_reading_the_version_holds_nothing_and_clears_nothing(server):
    hits = "vllm:prefix_cache_hits_total"
    complete(server, 1)
    body = server.completion(PROMPT[::-1], 900, stream=True)
    with server.post("/v1/completions", body, stream=True) as stream:
        next(lines := stream.iter_lines())
        server.ok("/pause?mode=keep&clear_cache=false")  # A switch would get 409.
        assert commit(server, [], if_version="default") == "default"
        assert server.get("/perturbation/version").json()["weight_version"] == "default"
        server.ok("/resume")
        lines.close()
    before = server.metric(hits)
    complete(server, 1)
    wait_until(lambda: server.metric(hits) > before)


def test_a_version_that_was_set_by_upstreams_route_is_the_version(server):
    server.ok("/update_weight_version", {"new_version": "step-5"})
    assert server.get("/perturbation/version").json()["weight_version"] == "step-5"
    version = commit(server, [A], if_version="step-5")
    assert server.get("/weight_info").json()["weight_version"] == version
    reply = server.ok("/perturbation/resume", {"base_version": "default"})
    assert reply["weight_version"] == "step-5"
    server.ok("/update_weight_version", {"new_version": "default"})


def test_a_reload_by_upstreams_means_is_noticed(server):
    put(server, [FULL])
    server.rpc("reload_weights")
    assert "by other means" in put(server, [A], 409)["error"]["message"]
    assert server.ok("/store_base")["weight_version"] == "default"
    assert server.get("/perturbation").json() == []


def test_a_recipe_for_another_checkpoint_or_other_flags_is_refused(server):
    recipe = edited(recipe_of(server), stored=[{"commit": [WIDE]}])
    assert recipe["checkpoint"]["name"] == server.model
    for change, cause in [
        ({"checkpoint": {"name": "other", "fingerprint": "0"}}, "checkpoint 'other'"),
        ({"dtype": "bfloat16"}, "needs --dtype 'bfloat16'"),
        ({"commits": "stochastic"}, "needs --perturb-commits 'stochastic'"),
        ({"settings": recipe["settings"] | {"exclude": ["*"]}}, "--perturb-exclude"),
    ]:
        assert cause in put_recipe(server, recipe | change, 409)["error"]["message"]
    assert recipe_of(server)["stored"] == []
    for change, cause in [
        ({"weight_version": "default"}, "changed after it was saved"),
        ({"checkpont": None}, "checkpont"),
    ]:
        assert cause in put_recipe(server, recipe | change, 400)["error"]["message"]
    moved = recipe["checkpoint"] | {"name": "/moved/elsewhere"}
    put_recipe(server, recipe | {"checkpoint": moved})


def test_a_recipe_of_the_first_release_opens(server):
    old = json.loads(Path(__file__).with_name("perturbation.json").read_text())
    put_recipe(server, old)
    restored = checksums(server)
    put_recipe(server, old | {"stored": [], "terms": old["stored"][0]})
    server.ok("/store_base")
    put(server, old["terms"])
    assert checksums(server) == restored


def test_an_export_copies_what_a_server_holds(server, tmp_path, tiny_model, capsys):
    def export(model, folder):
        options = [f"--server={server.url}", "--api-key=tml-key"]
        return cli.main(["export", model, str(tmp_path / folder), *options])

    commit(server, [A])
    commit(server, [B])
    assert export(server.model, "out") == 0
    expected = low_rank.merged(checkpoints.read(server.model), [A, B])
    exported = checkpoints.read(tmp_path / "out")
    assert exported.keys() == expected.keys()
    assert max((exported[n] - expected[n]).abs().max() for n in expected) < 1e-7
    saved = json.loads((tmp_path / "out/perturbation.json").read_text())
    version = server.get("/weight_info").json()["weight_version"]
    assert put_recipe(server, saved)["weight_version"] == version

    for other in (str(tmp_path / "out"), tiny_model("llama")):
        assert export(other, "refused") == 1
        assert "is another" in capsys.readouterr().err
    assert not (tmp_path / "refused").exists()
