"""What the network's own release accepts and answers, and only under the profile."""

import pytest

from tests.support.client import POW

DECODE = {"decode": True, "max_tokens": 3}
NUMBERS = {"node_id": "0", "block_height": "7", "seq_len": "24", "batch_size": "2"}


@pytest.fixture
def plain(serve):
    return serve(hidden_size=256, priority="poc")


@pytest.fixture
def gonka(serve, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    return serve(hidden_size=256, priority="poc")


def ask(node, route="generate", **fields):
    return node.post(
        f"{POW}/{route}", node.body(**{"nonces": [1], "wait": True} | fields)
    )


def test_without_the_profile_these_stay_refused_or_absent(plain):
    assert ask(plain, model="/weights").status_code == 409
    assert ask(plain, **NUMBERS).status_code == 400
    assert ask(plain, decode=True, max_tokens=0).status_code == 400
    assert "server_gpu" not in ask(plain, debug=True, **DECODE).json()
    with plain.mining():
        assert "PoC generation is active" not in plain.post("/v1/completions").text


def test_the_models_path_and_numbers_as_strings_give_the_same_result(gonka):
    artifacts = gonka.generate([1])
    assert gonka.generate(["1"], model="/weights", **NUMBERS) == artifacts
    verdict = gonka.validate(
        [artifacts[0] | {"nonce": "1"}], stat_test={"dist_threshold": "0.5"}
    )
    assert (verdict["n_total"], verdict["n_mismatch"]) == (1, 0)
    assert ask(gonka, seq_len="many").status_code == 400
    assert ask(gonka, model="/other").status_code == 409


def test_points_as_strings_do_not_count_against_the_prover(gonka):
    [artifact] = gonka.generate([1], **DECODE)
    artifact["k_points_steps"] = list(map(str, artifact["k_points_steps"]))
    assert gonka.validate([artifact], **DECODE)["n_mismatch"] == 0


def test_decoding_no_tokens_gives_step_0_alone(gonka):
    [artifact] = gonka.generate([1], decode=True, max_tokens=0)
    assert len(artifact["k_points_steps"]) == 1
    assert gonka.validate([artifact], decode=True, max_tokens=0)["n_mismatch"] == 0


def test_results_name_the_server_and_the_503_has_the_networks_words(gonka):
    for result in (ask(gonka).json(), gonka.result(gonka.enqueue([1]))):
        assert result["server_gpu"] == "cpu"
        assert result["server_engine"].startswith("vllm 0.")
    with gonka.mining():
        reply = gonka.post("/v1/completions").json()
    assert reply == {
        "error": "poc_generation_active",
        "detail": "PoC generation is active",
    }


def test_debug_is_refused_where_the_network_would_add_to_the_result(gonka):
    assert "debug" in ask(gonka, debug=True, **DECODE).json()["detail"]
    assert ask(gonka, debug=False, **DECODE).ok
    assert ask(gonka, debug=True).ok


def test_enforced_points_replace_those_of_the_artifacts(plain):
    first, second, third = plain.generate([1, 2, 3], **DECODE)
    wrong = [(point + 8) % 16 for point in second["k_points_steps"]]
    enforced = {"1": first.pop("k_points_steps"), "2": wrong}
    verdict = plain.validate(
        [first, second, third], enforced_k_steps=enforced, **DECODE
    )
    assert (verdict["n_total"], verdict["mismatch_nonces"]) == (3, [2])


VALIDATION = {"validation": {"artifacts": [{"nonce": 1, "k_points_steps": [0] * 4}]}}


@pytest.mark.parametrize(
    ("route", "field", "value", "rest"),
    [
        ("generate", "per_nonce_reflection", True, {}),
        ("init/generate", "per_nonce_reflection", True, DECODE),
        ("generate", "enforced_k_steps", {"1": [0] * 4}, VALIDATION),
        ("generate", "enforced_k_steps", {"1": [0] * 4}, DECODE),
        ("generate", "enforced_k_steps", {"2": [0] * 4}, DECODE | VALIDATION),
        ("generate", "enforced_k_steps", {"x": [0] * 4}, DECODE | VALIDATION),
        ("init/generate", "enforced_k_steps", {"1": [0] * 4}, DECODE),
    ],
)
def test_a_field_that_cannot_apply_is_refused(plain, route, field, value, rest):
    reply = ask(plain, route, **{field: value}, **rest)
    assert (reply.status_code, field in reply.json()["detail"]) == (400, True)
