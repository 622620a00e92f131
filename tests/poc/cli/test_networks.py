import json
from pathlib import Path

import pytest

from tests.poc.cli.conftest import moved, unit_vectors
from tests.support.data import gpu_recording

TEST = ("dist_threshold", "p_mismatch", "fraud_threshold")
CHAINS = [{"nonce": nonce, "k_points": "0123"} for nonce in range(4)]


def applied(run):
    return tuple(run.json[name] for name in TEST)


@pytest.mark.parametrize(
    ("network", "model", "prefill", "decode"),
    [
        ("minimax", "MiniMaxAI/MiniMax-M2.7", 0.75, 0.05),
        ("deepseek", "/hub/models--deepseek-ai--DeepSeek-V4-Flash-0731/x", 0.41, 0.05),
        ("glm", "zai-org/glm-5.3-flash", 0.44, 0.025),
    ],
)
def test_each_model_has_its_test_and_a_note(poc, save, network, model, prefill, decode):
    for content, threshold in (unit_vectors(4), prefill), (CHAINS, decode):
        compare = ["compare", *[save("a", content, model=model)] * 2, "--json"]
        run = poc(*compare, "--network", network)
        assert (applied(run), run.err) == ((threshold, 0.1, 0.05), "")
        run = poc(*compare)
        assert applied(run) == (0.02, 0.001, 0.01)
        assert run.err.count(f"--network {network}") == 1


def test_a_flag_wins_and_another_models_test_is_noted(poc, save):
    a = save("a", unit_vectors(4), model="zai-org/GLM-5.3-Flash")
    run = poc("compare", a, a, "--json", "--network=minimax", "--p-mismatch=0.2")
    assert (applied(run), "--network glm" in run.err) == ((0.75, 0.2, 0.05), True)


def test_real_recordings_get_the_networks_verdict(poc):
    for name in "fp8", "awq4":
        Path(name).write_text(json.dumps(gpu_recording(f"minimax-{name}-2xh200.json")))
    run = poc("compare", "fp8", "awq4", "--network=minimax", "--json")
    assert (run.code, run.json["n_mismatch"]) == (2, 444)


def test_a_servers_model_is_noted_and_mine_records_the_threshold(poc, node, faulty):
    def rename(path, body, reply):
        if path == "/v1/models":
            reply["data"] = [{"id": "MiniMaxAI/MiniMax-M2.7"}]
            return 200

    mine = ["mine", "-o", "a", "--count=2", "--seq-len=8"]
    assert "--network minimax" in poc(*mine, on=faulty(node, rename)).err
    poc(*mine, "--model=model", "--network=glm", on=node)
    assert json.loads(Path("a").read_text())["dist_threshold"] == 0.44
    run = poc("validate", "a", "--network=deepseek", "--json", on=node)
    assert (applied(run), run.err) == ((0.41, 0.1, 0.05), "")


def test_calibrate_keeps_the_networks_rates(poc, save):
    vectors = unit_vectors(300)
    a = save("a", vectors)
    flags = ["--honest", a, save("b", moved(vectors, 0.1)), "--json"]
    flags += ["--cheating", a, save("c", moved(vectors, 0.9))]
    assert applied(poc("calibrate", *flags, "--network=glm"))[1:] == (0.1, 0.05)
    assert applied(poc("calibrate", *flags))[2] == 0.01
