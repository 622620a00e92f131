"""On the real service over a pretend engine, which can be held and broken."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from tests.support.client import POW
from tests.support.data import gpu_recording
from tests.support.processes import files_limited_to
from tests.support.receiver import wait_until
from tests.support.server import free_port
from vllm.poc.cli import rounds

FLAGS = ["--model=model", "--block-hash=block", "--public-key=key", "--seq-len=24"]
MINE = ["mine", "-o", "out.json", *FLAGS]
NETWORK_KEYS = [
    *("model", "seq_len", "k_dim", "block_hash", "block_height", "public_key"),
    *("node_id", "node_count", "dist_threshold", "additional_args", "source"),
    *("generated_at", "encoding", "artifacts"),
]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(rounds, "POLL_SECONDS", 0.05)


@pytest.fixture
def deaf_url():
    """A port of our own that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def saved():
    return json.loads(Path("out.json").read_text())


def num_computed(node):
    return node.metric("vllm:poc_nonces_total")


@contextmanager
def once_mined(node, count, action):
    def wait_and_act():
        wait_until(lambda: num_computed(node) >= count)
        action()

    with ThreadPoolExecutor() as pool:
        done = pool.submit(wait_and_act)
        yield
        done.result()


@pytest.mark.parametrize("mode", [[], ["--no-round"]], ids=str)
def test_a_count_is_saved_in_the_networks_layout(poc, node, mode):
    flags = ["--count=30", "--node-id=2", "--node-count=3", "--block-height=7"]
    run = poc(*MINE, *flags, *mode, "--json", on=node)
    assert (run.code, run.json["n_artifacts"]) == (0, 30)
    assert run.json["nonces_per_minute"] > 0
    assert node.status()["status"] == "IDLE"
    assert (list(saved()), saved()["block_height"]) == (NETWORK_KEYS, 7)
    nonces = [artifact["nonce"] for artifact in saved()["artifacts"]]
    assert (len(nonces), {nonce % 3 for nonce in nonces}) == (30, {2})
    assert saved()["artifacts"] == node.generate(nonces)
    assert os.listdir() == ["out.json"]


@pytest.mark.parametrize("limit", ["--count=20", "--duration=1"])
def test_a_terminal_gets_a_bar_with_the_rate(poc, node, monkeypatch, limit):
    assert poc(*MINE, "--count=1", on=node).err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = poc(*MINE, limit, on=node).err
    assert re.search(r"mining: +[1-9]\d*%\|.* nonces, [1-9][\d,]* a minute", shown)
    assert "validating:" in poc("validate", "out.json", "--sample=9", on=node).err


def test_that_layout_is_the_one_recorded_on_a_gpu():
    assert list(gpu_recording("qwen3-0.6b-rtx5060ti.json")) == NETWORK_KEYS


def test_a_time_keeps_what_only_the_last_callback_brings(poc, serve):
    node = serve(callback_interval=1000)
    assert poc(*MINE, "--duration=0.3", on=node).code == 0
    assert len(saved()["artifacts"]) == num_computed(node) > 0


@pytest.mark.parametrize(
    ("number", "mode"),
    [
        (signal.SIGINT, []),
        (signal.SIGTERM, []),
        (signal.SIGINT, ["--no-round"]),
    ],
    ids=str,
)
def test_a_signal_stops_the_work_and_keeps_what_was_mined(poc, serve, number, mode):
    node = serve(callback_interval=1000)
    before = signal.getsignal(number)

    def interrupt():
        node.engine.held = True
        os.kill(os.getpid(), number)

    with once_mined(node, 50, interrupt):
        run = poc(*MINE, *mode, "--duration=60", "--json", on=node)
    assert (run.code, run.json["interrupted"]) == (0, True)
    assert len(saved()["artifacts"]) >= (24 if mode else 50)
    wait_until(lambda: not node.engine.requests)
    assert node.status()["status"] == "IDLE"
    assert signal.getsignal(number) == before


def test_a_second_ctrl_c_loses_nothing(poc, node, faulty):
    def interrupt(path, body, reply):
        if path.endswith("/stop") or (reply.get("stats") or {}).get("total_processed"):
            os.kill(os.getpid(), signal.SIGINT)

    assert poc(*MINE, "--duration=60", on=faulty(node, interrupt)).code == 0
    assert len(saved()["artifacts"]) == num_computed(node)


def test_anothers_round_is_left_alone_even_for_the_same_challenge(poc, node):
    with node.mining():
        poc(*MINE, "--count=5", on=node).assert_error("already running", "--no-round")
        assert poc(*MINE, "--count=5", "--no-round", on=node).code == 0
        assert node.status()["status"] == "GENERATING"


def test_a_round_that_replaced_ours_is_left_alone(poc, node, faulty):
    def replace_round(path, body, reply):
        config = reply.get("config") or {"block_height": 0}
        if config["block_height"] and reply["stats"]["total_processed"]:
            node.stop()
            node.ok(f"{POW}/init/generate", node.body(block_height=0))

    run = poc(*MINE, "--duration=60", on=faulty(node, replace_round))
    run.assert_error("ended early", "saved")
    assert node.status()["status"] == "GENERATING"
    assert saved()["artifacts"]


def test_anothers_jobs_are_not_cancelled(poc, node):
    node.engine.held = True
    job = node.enqueue([1])
    poc(*MINE, "--count=5", on=node).assert_error("unfinished jobs")
    node.engine.held = False
    assert node.result(job)["status"] == "completed"


def test_a_round_is_stopped_even_if_the_reply_to_its_start_is_lost(poc, node, faulty):
    proxy = faulty(node, lambda path, *_: 502 if "init" in path else None)
    poc(*MINE, on=proxy).assert_error("502")
    assert node.status()["status"] == "IDLE"


def test_a_round_that_cannot_be_stopped_is_reported_and_saved(poc, node, faulty):
    def fail(path, body, reply):
        delivered = node.metric("vllm:poc_artifacts_delivered_total")
        return 500 if path.endswith("/status") and delivered else None

    run = poc(*MINE, on=faulty(node, fail))
    run.assert_error("may still be running", f"{POW}/stop", "saved")
    assert saved()["artifacts"]


def test_callbacks_that_never_come_end_the_round(poc, node, deaf_url, monkeypatch):
    monkeypatch.setattr(rounds, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(rounds, "LAST_CALLBACK_SECONDS", 0.1)
    Path("out.json").write_text("old")
    run = poc(*MINE, "--callback-url", deaf_url, on=node)
    run.assert_error("no callback came", "--no-round")
    assert node.status()["status"] == "IDLE"
    assert Path("out.json").read_text() == "old"


def test_callbacks_come_on_loopback_and_only_from_who_knows_the_path(poc, node, faulty):
    statuses = []

    def intrude(path, body, reply):
        if "init" in path:
            assert body["url"].startswith("http://127.0.0.1:")
            root = body["url"].rpartition("/")[0]
            for base, nonce in (root, 10**6), (body["url"], "text"):
                forged = {"artifacts": [{"nonce": nonce}]}
                reply = requests.post(f"{base}/generated", json=forged, timeout=10)
                statuses.append(reply.status_code)

    assert poc(*MINE, "--count=5", on=faulty(node, intrude)).code == 0
    assert statuses == [404, 400]


def test_callbacks_can_be_given_an_address(poc, node):
    port = free_port()
    flags = [f"--listen=127.0.0.1:{port}", f"--callback-url=http://localhost:{port}/"]
    assert poc(*MINE, "--count=5", *flags, on=node).code == 0
    assert len(saved()["artifacts"]) == 5


def test_a_round_of_unknown_owner_is_reported_and_not_stopped(poc, node, faulty):
    proxy = faulty(node, lambda path, body, reply: reply.update(config=None))
    poc(*MINE, on=proxy).assert_error("whose round", "may still be running")
    assert node.status()["status"] == "GENERATING"


def test_a_file_never_mixes_two_states_of_the_weights(poc, node, faulty):
    def switch(path, body, reply):
        if "artifacts" in reply:
            reply["weight_version"] = "second" if body["nonces"][0] else "first"

    run = poc(*MINE, "--no-round", "--count=50", on=faulty(node, switch))
    run.assert_error("weights changed")
    assert (saved()["weight_version"], len(saved()["artifacts"])) == ("first", 8)


def test_an_engine_that_dies_leaves_what_was_mined(poc, node):
    with once_mined(node, 50, lambda: setattr(node.engine, "errored", True)):
        poc(*MINE, on=node).assert_error("ended early", "saved")
    assert len(saved()["artifacts"]) >= 50


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "missing/out.json"], "cannot write"),
        (["-o", "."], "not a regular file"),
        (["--model=other"], "serves model 'model', not 'other'"),
        (["--seq-len=4096"], "max_model_len"),
        (["--max-tokens=4"], "needs --decode"),
        (["--listen=0.0.0.0"], "needs --callback-url"),
        (["--listen=127.0.0.1:port"], "HOST:PORT"),
        (["--count=0"], "from 1"),
        (["--api-key=a\nb"], "line break"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_work(poc, node, flags, cause):
    poc(*MINE, *flags, on=node).assert_error(cause)
    assert (num_computed(node), os.listdir()) == (0, [])


def test_a_busy_port_and_a_missing_server_are_named(poc, node, deaf_url):
    run = poc(*MINE, "--listen", node.url.removeprefix("http://"), on=node)
    run.assert_error("cannot listen", "in use")
    poc(*MINE, "--url", deaf_url).assert_error(f"no answer from {deaf_url}")
    poc(*MINE, "--url", f"{node.url}/elsewhere").assert_error("--enable-poc")


@pytest.mark.parametrize(
    "launch", [{"profile": True}, {"poc_priority": "poc"}], ids=str
)
def test_a_round_that_would_abort_chat_must_be_asked_for(poc, launched, launch):
    server = launched(**launch)
    run = poc(*MINE, "--count=5", on=server)
    assert (run.code, "--round" in run.err) == (0, True)
    assert f"{POW}/init/generate" not in server.paths
    assert poc(*MINE, "--count=5", "--round", on=server).code == 0
    assert f"{POW}/init/generate" in server.paths


def test_a_full_disk_is_named_before_any_work(poc, node, monkeypatch):
    with files_limited_to(0):
        run = poc(*MINE, on=node)
    run.assert_error("cannot write out.json")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=9, free=9)
    )
    poc(*MINE, "--count=1000", on=node).assert_error("128,000 bytes", "9 free")
    assert (num_computed(node), os.listdir()) == (0, [])


def test_a_destination_that_vanishes_loses_no_work(poc, node, faulty):
    def remove(path, body, reply):
        if path.endswith("/stop"):
            shutil.rmtree("folder")

    os.mkdir("folder")
    run = poc(*MINE, "--count=30", "-o", "folder/out.json", on=faulty(node, remove))
    [rescued] = os.listdir()
    run.assert_error("cannot write folder/out.json", "30 artifacts are in", rescued)
    assert poc("validate", rescued, "--json", on=node).json["n_total"] == 30


def test_a_disk_that_fills_loses_no_work(poc, node):
    Path("out.json").write_text("old")
    with files_limited_to(1500):
        run = poc(*MINE, "--count=30", "--no-round", on=node)
    assert (run.code, "30 artifacts are on stdout" in run.err) == (1, True)
    assert run.json["artifacts"] == node.generate(range(30))
    assert Path("out.json").read_text() == "old"
    [journal] = set(os.listdir()) - {"out.json"}
    assert poc("validate", journal, "--json", on=node).json["n_total"] == 8


def test_a_command_that_is_killed_leaves_its_work_and_no_round(poc, node):
    def journals():
        return [p for p in Path().glob("out.*.jsonl") if p.read_text().endswith("\n")]

    script = "import sys; from vllm.poc.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", script, *MINE, "--url", node.url]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: journals() or process.poll() is not None, 300)
            node.engine.held, mined = True, node.status()["status"]
        finally:
            process.kill()
    assert mined == "GENERATING"
    wait_until(lambda: node.status()["status"] == "IDLE", 300)
    node.engine.held = False
    run = poc("validate", *journals(), "--json", on=node)
    assert (run.code, run.json["n_mismatch"]) == (0, 0)
