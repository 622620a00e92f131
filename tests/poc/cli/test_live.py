"""The commands on a real engine."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
from itertools import count
from pathlib import Path

import pytest

from tests.poc.cli.conftest import encoded, unit_vectors

PREFILL = ["--seq-len=24"]
DECODE = ["--seq-len=8", "--decode", "--max-tokens=6"]
either_scheme = pytest.mark.parametrize(
    "scheme", [PREFILL, DECODE], ids=["prefill", "decode"]
)
QUICK = ["--count=4", "--duration=0.05", "--json"]


def load(name):
    return json.loads(Path(name).read_text())


@either_scheme
def test_what_is_mined_validates_and_a_copy_does_not(poc, served, scheme):
    assert poc("mine", "-o", "a", "--count=10", *scheme, on=served).code == 0
    poc("mine", "-o", "b", "--count=10", *scheme, "--no-round", on=served)
    assert poc("compare", "a", "b").code == 0
    run = poc("validate", "a", "--json", on=served)
    assert (run.code, run.json["n_total"], run.json["n_mismatch"]) == (0, 10, 0)
    assert (load("a")["dtype"], run.json["dist_threshold"]) == ("float32", 0.02)
    assert run.json["test"] == "that for float32, which both sides use"
    Path("copy").write_text(json.dumps(load("a") | {"public_key": "thief"}))
    run = poc("validate", "copy", "--json", on=served)
    assert (run.code, run.json["n_mismatch"]) == (2, 10)


def test_margins_are_the_evidence_and_calibrate_the_decode_scheme(poc, served):
    poc("mine", "-o", "fair", "--count=24", *DECODE, "--no-round", on=served)
    file = load("fair")
    assert {len(artifact["k_points"]) for artifact in file["artifacts"]} == {7}
    Path("copy").write_text(json.dumps(file | {"public_key": "thief"}))
    for name in "fair", "copy":
        Path(f"{name}.report").write_text(
            poc("validate", name, "--json", on=served).out
        )
    assert [row["nonce"] for row in load("copy.report")["per_nonce"]] == [*range(24)]
    run = poc("calibrate", "--honest=fair.report", "--cheating=copy.report", "--json")
    margins = load("fair.report")["margins"], load("copy.report")["margins"]
    assert margins[0]["max"] < run.json["dist_threshold"] < margins[1]["p50"]

    file["artifacts"][5]["k_points"] = "012x456"
    file["artifacts"][6]["k_points"] = ""
    Path("broken").write_text(json.dumps(file))
    run = poc("validate", "broken", on=served)
    assert (run.code, "5 (2), 6 (2)" in run.out) == (2, True)


def test_the_stronger_rng_travels_in_the_file(poc, served):
    poc("mine", "-o", "a", "--count=4", *PREFILL, "--stronger-rng", on=served)
    assert poc("validate", "a", on=served).code == 0
    Path("b").write_text(json.dumps(load("a") | {"poc_stronger_rng": None}))
    run = poc("validate", "b", on=served)
    assert (run.code, "Give --stronger-rng" in run.err) == (1, True)
    assert poc("validate", "b", "--stronger-rng", on=served).code == 0
    assert poc("validate", "b", "--no-stronger-rng", on=served).code == 2


def test_the_key_and_the_model_have_defaults(poc, served, save, monkeypatch):
    command = ["validate", save("file", served.generate(range(3))), "--url", served.url]
    poc(*command).assert_error("401", "--api-key")
    monkeypatch.setenv("VLLM_API_KEY", "tml-key")
    run = poc(*command, "--json")
    assert (run.code, run.json["model"]) == (0, served.model)


def test_perturbed_weights_are_mined_with_jobs_and_named(poc, served):
    mine = ["mine", "--count=8", *PREFILL, "-o"]
    poc(*mine, "base", on=served)
    try:
        served.ok("/perturb", {"seed": 1, "sigma": 0.02})
        poc(*mine, "noisy", on=served).assert_error("409", "--no-round")
        poc("validate", "base", on=served).assert_error("409", "perturbed")
        poc("selftest", *PREFILL, *QUICK, on=served).assert_error("409", "perturbed")
        assert poc(*mine, "noisy", "--no-round", on=served).code == 0
    finally:
        served.ok("/reset")
    assert load("noisy").keys() - load("base").keys() == {"weight_version"}
    assert poc("compare", "base", "noisy").code == 2


def test_the_installed_command_shows_its_rate_and_survives_ctrl_c(served, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [
        Path(sys.executable).with_name("vllm"),
        "poc",
        "mine",
        *PREFILL,
        "--json",
    ]
    command += ["--url", served.url, "--api-key=tml-key", "-o", tmp_path / "out"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs)
    os.close(theirs)
    try:
        shown = b""
        while shown.count(b" a minute") <= shown.count(b" 0 a minute"):
            assert select.select([ours], [], [], 300)[0]
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=120)[0])
        assert (process.returncode, served.status()["status"]) == (0, "IDLE")
    finally:
        process.kill()
        os.close(ours)
        served.stop()
    assert len(load(tmp_path / "out")["artifacts"]) == report["n_artifacts"] > 0


@either_scheme
def test_a_sound_server_passes_its_self_test(poc, served, scheme):
    run = poc("selftest", *scheme, *QUICK, "--batch-sizes", 1, 0, on=served)
    assert (run.code, len(run.json["checks"])) == (0, 4), run.out
    alone, batched = run.json["rates"]
    assert alone["nonces_per_minute"] > 0
    # A nonce alone takes one step, or a prefill of 8 and 6 more steps.
    assert alone["tokens_per_step"] == (24 if scheme is PREFILL else 14 / 7)
    assert batched["nonces"] >= 8


@either_scheme
def test_a_preflight_passes_its_own_file_and_lists_other_flags(poc, served, scheme):
    poc("mine", "-o", "a", "--count=30", *scheme, "--no-round", on=served)
    same = ["--dtype", "float32", "--max_model_len=1K", "-tp", "1", "--enforce-eager"]
    other = ["--kv-cache-dtype", "fp8", "-cc", '{"max_cudagraph_capture_size": 608}']
    Path("a").write_text(json.dumps(load("a") | {"additional_args": same + other}))
    flags = "--reference=a", "--p-mismatch=0.1", *QUICK, "--batch-sizes"
    run = poc("selftest", *flags, on=served)
    assert (run.code, len(run.json["checks"])) == (0, 7), run.out
    assert run.json["checks"]["round"]["passed"]
    found = run.json["reference"]
    assert (found["n_total"], found["n_mismatch"], found["fraud_chance"]) == (30, 0, 0)
    differences = {each.pop("flag"): each for each in found["flag_differences"]}
    assert differences["--kv-cache-dtype"] == {"reference": "fp8", "server": "auto"}
    assert differences["--block-size"] == {"server": 32}
    assert "--compilation-config.max_cudagraph_capture_size" in differences
    assert not differences.keys() & {
        *("--dtype", "--max-model-len", "--tensor-parallel-size", "--enforce-eager"),
        *("--port", "--api-key"),
    }


def test_nonces_run_alone_even_where_batch_size_is_ignored(poc, served, faulty):
    sizes = []

    def under_profile(path, body, reply):
        if path.endswith("/launch"):
            reply["profile"] = True
        elif "artifacts" in reply and body.get("batch_size") == 1:
            sizes.append(len(body["nonces"]))

    proxy = faulty(served, under_profile)
    assert poc("selftest", *PREFILL, *QUICK, "--batch-sizes", on=proxy).code == 0
    assert sizes == [1] * 8


def test_the_launch_tells_no_key_or_path(served):
    text = served.get("/v1/poc/launch").text
    assert '"max_num_seqs":4' in text
    assert '"poc_priority":"chat"' in text  # Though no flag gave it.
    assert "tml-key" not in text
    assert "/" not in text


def test_a_cpu_server_beside_a_gpu_fails_at_once(poc, served, faulty, save):
    proxy = faulty(served, lambda path, body, reply: reply.update(has_gpu=True))
    run = poc("selftest", "--reference", save("a", unit_vectors(4)), on=proxy)
    assert (run.code, "VLLM_TARGET_DEVICE=cuda" in run.out) == (2, True)
    assert not any(path.endswith("/generate") for path in proxy.paths)


def _unrepeatable():
    calls = count()

    def fault(path, body, reply):
        if "artifacts" in reply and next(calls) == 1:
            reply["artifacts"] = encoded(unit_vectors(4))

    return fault


def _batch_dependent(path, body, reply):
    if "artifacts" in reply and body.get("batch_size") == 0:
        reply["artifacts"][2:] = encoded(unit_vectors(2), first=2)


def _gullible(path, body, reply):
    if "n_mismatch" in reply:
        reply.update(n_mismatch=0, mismatch_nonces=[], fraud_detected=False)


def _corrupting():
    calls = count()

    def fault(path, body, reply):
        if "choices" in reply and next(calls) == 3:
            reply["choices"][0]["token_ids"][-1] += 1

    return fault


@pytest.mark.parametrize(
    ("make_fault", "failures"),
    [
        (_unrepeatable, ["repeatability"]),
        (lambda: _batch_dependent, ["batch_independence", "chat_unchanged"]),
        (lambda: _gullible, ["forgery_caught"]),
        (_corrupting, ["chat_unchanged"]),
    ],
    ids=["unrepeatable", "batch-dependent", "gullible", "corrupting"],
)
def test_each_fault_fails_its_own_check(poc, served, faulty, make_fault, failures):
    proxy = faulty(served, make_fault())
    run = poc("selftest", *PREFILL, *QUICK, "--batch-sizes", on=proxy)
    checks = run.json["checks"]
    assert [name for name in checks if not checks[name]["passed"]] == failures
    assert run.code == 2
    assert not any(path.endswith(("/stop", "/init/generate")) for path in proxy.paths)


def test_a_self_test_keeps_out_of_a_round(poc, served):
    with served.mining():
        poc("selftest", on=served).assert_error("mining a round")
