import json
from pathlib import Path

import pytest

from tests.poc.cli.conftest import moved, unit_vectors
from tests.support.data import gpu_recording, gpu_recording_path
from vllm.poc import artifacts

TEST = ("dist_threshold", "p_mismatch", "fraud_threshold")
CHAINS = [{"nonce": nonce, "k_points": "0123"} for nonce in range(4)]
CODES = {False: 0, None: 1, True: 2}
MINE = ["mine", "-o", "a", "--model=model", "--count=2", "--seq-len=8"]


def applied(run):
    return tuple(run.json[name] for name in TEST)


@pytest.mark.parametrize(
    ("network", "model", "prefill", "decode"),
    [
        ("minimax", "MiniMaxAI/MiniMax-M2.7", 0.75, 0.0395),
        ("deepseek", "/hub/models--deepseek-ai--DeepSeek-V4-Flash-0731/x", 0.41, 0.027),
        ("glm", "zai-org/glm-5.3-flash", 0.44, 0.017),
    ],
)
def test_each_model_has_its_test(poc, save, network, model, prefill, decode):
    for content, threshold in (unit_vectors(4), prefill), (CHAINS, decode):
        for name, flags in (model, []), (None, ["--network", network]):
            run = poc(
                "compare", *[save("a", content, model=name)] * 2, "--json", *flags
            )
            assert (applied(run), run.err) == ((threshold, 0.1, 0.01), "")
            assert run.json["test"].lower().startswith(f"the network's for {network}")


def test_a_flag_wins_but_another_models_test_is_an_error(poc, save):
    a = save("a", unit_vectors(4), model="zai-org/GLM-5.3-Flash")
    assert applied(poc("compare", a, a, "--json", "--p-mismatch=0.2"))[1] == 0.2
    poc("compare", a, a, "--network=minimax").assert_error("needs --network glm")


def test_real_recordings_get_the_networks_verdict(poc):
    for name in "fp8", "awq4":
        Path(name).write_text(json.dumps(gpu_recording(f"minimax-{name}-2xh200.json")))
    run = poc("compare", "fp8", "awq4", "--network=minimax", "--json")
    assert (run.code, run.json["n_mismatch"]) == (2, 444)


@pytest.mark.parametrize(
    ("a", "b", "flags", "verdict"),
    [
        ("qwen235b-fp8-4xh100", "qwen235b-fp8-2xb200", [], None),
        ("qwen235b-fp8-4xh100", "qwen235b-fp8-2xb200", ["--dist-threshold=0.2"], None),
        ("qwen235b-fp8-4xh100", "qwen235b-fp8-4xh100", [], False),
        ("minimax-fp8-2xh200", "minimax-awq4-2xh200", [], True),
        ("minimax-fp8-2xh200", "minimax-awq4-2xh200", ["--model=MiniMax-M2.7"], True),
    ],
    ids=str,
)
def test_gpus_of_unknown_dtype_get_a_verdict_only_if_every_test_agrees(
    poc, a, b, flags, verdict
):
    files = [gpu_recording_path(f"{name}.json") for name in (a, b)]
    run = poc("compare", *files, *flags, "--json")
    assert (run.code, run.json["fraud_detected"]) == (CODES[verdict], verdict)
    assert ("--network" in run.err) == (verdict is None)


def test_two_honest_gpus_pass_once_the_validators_dtype_is_known(poc):
    ours = gpu_recording("qwen235b-fp8-4xh100.json") | {"dtype": "quantised"}
    Path("ours").write_text(json.dumps(ours))
    run = poc(
        "compare", "ours", gpu_recording_path("qwen235b-fp8-2xb200.json"), "--json"
    )
    assert (run.code, applied(run), run.json["n_mismatch"]) == (0, (0.2, 0.1, 0.01), 26)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"),
    [
        ("float32", "float32", [False, True, True, True]),
        ("float32", "bfloat16", [False, None, None, True]),
        ("float32", None, [False, None, None, True]),
        (None, "quantised", [False, None, None, True]),
        ("bfloat16", "float32", [False, False, None, True]),
    ],
    ids=str,
)
def test_a_provers_word_never_earns_a_pass(
    poc, node, launched, save, ours, theirs, verdicts
):
    found = [artifact["vector_b64"] for artifact in node.generate(range(8))]
    vectors, server = (
        artifacts.decode(found, 12),
        launched(dtype=ours) if ours else node,
    )
    a = save("a", vectors, dtype=ours)
    for distance, verdict in zip([0.001, 0.1, 0.5, 1], verdicts, strict=True):
        b = save("b", moved(vectors, distance), dtype=theirs, model="model")
        for run in (
            poc("compare", a, b, "--json"),
            poc("validate", b, "--json", on=server),
        ):
            assert (run.code, run.json["fraud_detected"]) == (CODES[verdict], verdict)
            assert ("--dist-threshold" in run.err) == (verdict is None)
            assert run.json["n_total"] == 8


def test_a_prover_cannot_name_a_lenient_model(poc, save):
    vectors = unit_vectors(50)
    claimed = save("b", moved(vectors, 0.5), model="MiniMaxAI/MiniMax-M2.7")
    run = poc("compare", save("a", vectors), claimed)
    assert (run.code, "suggests --network minimax" in run.err) == (1, True)


def test_too_few_nonces_for_fraud_are_no_pass(poc, save):
    files = save("a", unit_vectors(1)), save("b", -unit_vectors(1))
    run = poc("compare", *files, "--network=glm")
    assert (run.code, "check more" in run.err) == (1, True)


@pytest.mark.parametrize(
    ("device", "settings", "dtype", "threshold"),
    [
        ("cpu", {"dtype": "auto"}, "float32", 0.02),
        ("cuda", {"dtype": "auto"}, "16-bit", 0.2),
        ("cpu", {"dtype": "half"}, "float16", 0.2),
        ("cuda", {"dtype": "float32", "quantization": "fp8"}, "quantised", 0.2),
        ("cuda", {"dtype": "auto", "kv_cache_dtype": "fp8"}, "quantised", 0.2),
    ],
    ids=str,
)
def test_mine_records_the_dtype(poc, launched, device, settings, dtype, threshold):
    poc(*MINE, "--no-round", on=launched(device, **settings))
    file = json.loads(Path("a").read_text())
    assert (file["dtype"], file["dist_threshold"]) == (dtype, threshold)


def test_the_checkpoint_behind_a_served_name_gives_the_test(poc, node, faulty):
    def name_checkpoint(path, body, reply):
        if path == "/v1/models":
            reply["data"] = [{"id": "model", "root": "MiniMaxAI/MiniMax-M2.7"}]
            return 200

    server = faulty(node, name_checkpoint)
    poc(*MINE, "--no-round", on=server)
    assert json.loads(Path("a").read_text())["dist_threshold"] == 0.75
    assert applied(poc("validate", "a", "--json", on=server)) == (0.75, 0.1, 0.01)
    run = poc("validate", "a", "--network=deepseek", "--json", on=node)
    assert (applied(run), run.err) == ((0.41, 0.1, 0.01), "")


def test_calibrate_keeps_the_networks_rates(poc, save):
    vectors = unit_vectors(300)
    a = save("a", vectors)
    flags = ["--honest", a, save("b", moved(vectors, 0.1)), "--json"]
    flags += ["--cheating", a, save("c", moved(vectors, 0.9))]
    assert applied(poc("calibrate", *flags, "--network=glm"))[1:] == (0.1, 0.01)
    assert applied(poc("calibrate", *flags))[2] == 0.01
