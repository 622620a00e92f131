"""Commits and recipes, on the shared server. Each test ends by rolling it back."""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.perturb import checkpoints, low_rank
from tests.perturb.client import PROMPT, checksums, put, put_recipe, recipe_of
from tests.perturb.members import sample
from tests.support.data import ROOT
from vllm.perturb import cli

A = {"seed": 7, "sigma": 0.004, "rank": 1}
B = {"seed": 2**64 - 1, "sigma": 0.002, "negate": True, "rank": 3}
FULL = {"seed": 3, "sigma": 0.003}


@pytest.fixture
def server(server):
    recipe, before = recipe_of(server), checksums(server)
    yield server
    assert put_recipe(server, recipe)["weight_version"] == "default"
    assert checksums(server) == before


def commit(server, terms, **fields):
    return server.ok("/commit", {"terms": terms} | fields)["weight_version"]


def test_a_commit_moves_the_base_under_the_list_and_the_members(server, tmp_path):
    member = A | {"seed": 8}
    sample(server, member, PROMPT, 1)  # Leaves KV that the commit must discard.
    put(server, [B])
    reply = server.ok("/commit", {"terms": [A, B], "if_version": None})
    assert (reply["tensors_touched"], reply["tensors_skipped"]) == (28, 19)
    sizes = {name: t.numel() for name, t in checkpoints.read(server.model).items()}
    moved = sum(size for name, size in sizes.items() if "_proj" in name)
    assert reply["changed_share"] == pytest.approx(moved / sum(sizes.values()))
    assert server.get("/perturbation").json() == [B]
    ids, ours = sample(server, member, PROMPT, 4)
    expected = low_rank.logprobs(server.model, [A, B, B, member], ids, tmp_path / "m")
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
        ({"terms": [A] * 4097}, "4096"),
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
    commit(server, [A, FULL])
    history.append(now())
    put(server, [B, FULL])
    server.ok("/store_base")
    commit(server, [B])
    commit(server, [A])
    put(server, [FULL])
    history.append(now())
    for place in (1, 2, 0, 2):
        put_recipe(server, history[place][0])
        assert now() == history[place]


def test_a_recipe_for_another_checkpoint_or_other_flags_is_refused(server):
    recipe = recipe_of(server) | {"stored": [{"commit": [A]}]}
    assert recipe["checkpoint"]["name"] == server.model
    for change, cause in [
        ({"checkpoint": {"name": "other", "fingerprint": "0"}}, "checkpoint 'other'"),
        ({"dtype": "bfloat16"}, "needs --dtype 'bfloat16'"),
        ({"commits": "stochastic"}, "needs --perturb-commits 'stochastic'"),
        ({"settings": recipe["settings"] | {"exclude": ["*"]}}, "--perturb-exclude"),
    ]:
        assert cause in put_recipe(server, recipe | change, 409)["error"]["message"]
    assert recipe_of(server)["stored"] == []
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


def test_the_example_commits_each_generation_and_plots(server, tmp_path, monkeypatch):
    plot = tmp_path / "curve.png"
    options = ["--api-key=tml-key", "--generations=2", "--pairs=2", f"--plot={plot}"]
    monkeypatch.setattr(sys, "argv", ["evolution", server.url, *options])
    runpy.run_path(str(ROOT / "examples/evolution.py"))
    assert [len(entry["commit"]) for entry in recipe_of(server)["stored"]] == [2, 2]
    assert plot.read_bytes().startswith(b"\x89PNG")
