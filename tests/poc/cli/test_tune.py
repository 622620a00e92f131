import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from yarl import URL

from tests.poc.cli.conftest import encoded, unit_vectors
from tests.support.client import CHALLENGE
from tests.support.data import ROOT
from tests.support.oracle import Oracle
from tests.support.server import FORKED, ONE_PROCESS, SMALL
from vllm.config.kernel import validate_moe_backend
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.fork.commands.report import CommandError
from vllm.poc.cli import candidates, flags, trial, windows
from vllm.poc.cli.candidates import Machine, Setting
from vllm.poc.cli.client import PocClient
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.version import __version__

TUNE = ["tune", "model", "--seq-len=24", "--p-mismatch=0.1", "--duration=120", "--json"]
STATE = Path("vllm-poc-tune/state.json")


def test_layouts_begin_with_the_size_that_is_known_to_fit():
    found = candidates.changes(
        Machine("CPU", 8, None), candidates.layout(4, 1), "", False
    )
    assert [
        (int(s.flags["--tensor-parallel-size"][0]), s.num_gpus) for s in found[:9]
    ] == [*((4, 4), (1, 4), (2, 4), (2, 2), (1, 2), (8, 8), (1, 8), (2, 8), (1, 1))]


def test_vllm_takes_every_built_in_change():
    parser, base = make_arg_parser(FlexibleArgumentParser()), candidates.layout(2, 1)
    found = {
        str(change): change
        for capability in (8, 9, 10, 12)
        for network in (None, "deepseek", "glm")
        for change in candidates.changes(
            Machine("", 6, capability), base, network, True
        )
    }
    assert "--moe-backend deep_gemm" in found
    for change in found.values():
        args = parser.parse_args(flags.words(change.flags))
        validate_moe_backend(args.moe_backend)
        assert args.attention_backend in {None, *AttentionBackendEnum.__members__}
        assert args.compilation_config.max_cudagraph_capture_size == args.max_num_seqs


@pytest.fixture
def machine(node, faulty, monkeypatch):
    """Stands in for servers, whose flags say how they behave, to test the search."""
    state = SimpleNamespace(started=[], on_start=lambda: None)

    def fault(path, body, reply):
        if path in ("/v1/models", "/v1/completions"):
            reply.update(data=[{"id": "model"}], choices=[])
            return 200
        if "--wrong" in state.started[-1].flags:
            for artifact in reply.get("artifacts", ()):
                artifact["nonce"] ^= 1

    @asynccontextmanager
    async def serving(model, setting, *_):
        state.started.append(setting)
        state.on_start()
        await asyncio.sleep(0.05)
        if "--broken" in setting.flags:
            raise CommandError("did not start: broken")
        yield PocClient(URL(proxy.url), None)

    async def measure(client, challenge, seconds):
        """Each flag multiplies it by its value; `--late` gains only beside `--b`."""
        setting = state.started[-1].flags
        found = 100 * (1.5 if {"--late", "--b"} <= setting.keys() else 1)
        for name in setting.keys() & {"--a", "--b", "--wrong"}:
            found *= float(setting[name][0])
        paid = dict.fromkeys(range(round(found * seconds / 60)), "")
        return windows.Payout(
            seconds, paid, len(paid) // (9 if "--slow" in setting else 3)
        )

    proxy = faulty(node, fault)
    monkeypatch.setattr(trial, "serving", serving)
    monkeypatch.setattr(windows, "measure", measure)
    return state


def tries(*changes):
    return [f"--try={change}" for change in changes]


def test_the_search_keeps_real_gains_that_pass(poc, machine):
    changes = tries(
        "--late", "--a 1.01", "--wrong 9", "--broken", "X=y --b 2", "--b 0.5"
    )
    run = poc(*TUNE, *changes, "--", "--port", "5001", "--mine", "a b")
    best = run.json["best"]
    assert (run.code, run.json["complete"], best["nonces_per_minute"]) == (0, True, 300)
    assert best["args"][4:] == ["--mine", "a b", "--b", "2", "--late"]
    assert best["variables"] == {"X": "y"}
    causes = {
        t["evidence"][:19] for t in run.json["trials"] if not t["nonces_per_minute"]
    }
    assert causes == {"fails the reference", "did not start: brok"}
    assert len({*map(str, machine.started)}) == len(machine.started)


def test_smaller_replicas_count_as_often_as_they_fit(poc, machine):
    run = poc(*TUNE, "--gpus=4", *tries("-tp 2 --a 0.6", "-tp 1 --a 0.25"))
    assert run.json["best"]["nonces_per_minute"] == 120


def test_a_run_that_is_stopped_reports_and_resumes(poc, machine):
    command = [*TUNE, *tries("--broken", "--a 2", "--b 3")]
    machine.on_start = lambda: (
        len(machine.started) == 4 and os.kill(os.getpid(), signal.SIGTERM)
    )
    run = poc(*command)
    assert (run.json["complete"], run.json["best"]["nonces_per_minute"]) == (False, 200)
    assert poc(*command).json["best"]["nonces_per_minute"] == 600
    assert machine.started[4] == machine.started[3]
    machine.started.clear()
    assert '"--a", "2", "--b", "3"]' in poc(*TUNE[:-1], *command[len(TUNE) :]).out
    assert not machine.started
    poc(*command, "--retry")
    assert {"--broken" in setting.flags for setting in machine.started} == {True}
    poc(*command, "--seq-len=25").assert_error("seq_len 24, not 25", "--state")


def test_a_run_does_not_resume_under_other_variables(poc, machine, monkeypatch):
    command = [*TUNE, *tries("--a 2")]
    monkeypatch.setenv("POC_STEP_TOKENS", "secret")
    first = poc(*command)
    assert "secret" not in STATE.read_text()
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    assert poc(*command).json == first.json
    monkeypatch.delenv("POC_STEP_TOKENS")
    poc(*command).assert_error("another POC_STEP_TOKENS", "--state")


def test_a_stored_run_resumes_with_the_test_that_it_began_with(poc, machine):
    command = [*TUNE, *tries("--a 2"), "--network=glm"]
    poc(*command, "--fraud-threshold=0.05")
    stored = json.loads(STATE.read_text())
    del stored["variables"]  # As the release before this one wrote it.
    STATE.write_text(json.dumps(stored))
    machine.started.clear()
    run = poc(*command)
    assert (run.code, run.json["fraud_threshold"], machine.started) == (0, 0.05, [])
    poc(*command, "--network=minimax").assert_error("dist_threshold 0.44, not 0.75")


def test_a_stored_run_does_not_resume_under_a_looser_test(poc, machine):
    poc(*TUNE, *tries("--a 2"), "--dist-threshold=0.5")
    poc(*TUNE, *tries("--a 2")).assert_error("dist_threshold 0.5, not 0.02")


def test_nothing_is_recommended_if_nothing_passes(poc, machine, save):
    command = [*TUNE, *tries("--a 2"), "--reference"]
    poc(*command, save("file", unit_vectors(8))).assert_error("fewer than 25")
    run = poc(*command, save("file", unit_vectors(25), dist_threshold=2))
    assert (run.code, run.json["best"], len(run.json["trials"])) == (1, None, 2)


def test_a_setting_passes_only_if_a_vote_of_fraud_is_unlikely(poc, node, machine, save):
    found = encoded(unit_vectors(27)) + node.generate(range(27, 200))
    command = [*TUNE, *tries("--a 2"), "--reference", save("file", found)]
    run = poc(*command)
    assert run.json["best"] is None
    assert run.json["trials"][0]["fraud_chance"] == pytest.approx(0.23, abs=0.01)

    stored = json.loads(STATE.read_text())
    for key in stored["outcomes"]:  # As the release before this one passed them.
        stored["outcomes"][key] = {
            "log": "0.log",
            "nonces_per_minute": 100.0,
            "evidence": "27 of 200 (13.5%) beyond 0.02, and fraud begins at 15.5%",
            "is_error": False,
        }
    STATE.write_text(json.dumps(stored))
    machine.started.clear()
    assert (poc(*command).json["best"], machine.started) == (None, [])


def test_a_discarded_setting_is_measured_once_its_risk_is_accepted(
    poc, node, machine, save
):
    found = encoded(unit_vectors(16)) + node.generate(range(16, 200))
    command = [*TUNE, *tries("--a 2"), "--reference", save("file", found)]
    assert poc(*command).code == 1
    run = poc(*command, "--max-fraud-chance=0.1")
    assert run.json["best"]["nonces_per_minute"] == 200


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--", "--poc-share", "0.5"], "POC_SHARE"),
        (["--", "-tp", "two"], "whole number"),
        (["--", "-tp", "2"], "needs 2 GPUs"),
        (["--try=fast"], "expected a flag"),
        (["--state=taken"], "cannot use"),
        (["--state=."], "not a state"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_start(poc, machine, words, cause):
    Path("taken").touch()
    Path("state.json").write_text("[]")
    poc(*TUNE, *words).assert_error(cause)
    assert not machine.started


def test_a_setting_that_delivers_late_or_nothing_is_discarded(poc, machine):
    run = poc(*TUNE, *tries("--slow --a 2", "--a 0"))
    _, late, empty = run.json["trials"]
    assert run.json["best"]["paid_nonces"] == 200
    assert "early share of 0.11" in late["evidence"]
    assert "delivered nothing in 120 s" in empty["evidence"]


def test_the_last_releases_state_resumes_with_its_window(poc, machine):
    STATE.parent.mkdir()
    stored = json.loads((ROOT / "tests/data/tune-state.json").read_text())
    stored["subject"]["version"] = __version__
    STATE.write_text(json.dumps(stored))
    command = [w for w in TUNE if "duration" not in w] + tries("--broken", "--a 2")
    run = poc(*command)
    assert (run.json["duration"], machine.started) == (120, [])
    assert (run.json["best"]["paid_nonces"], len(run.json["trials"])) == (420, 4)
    assert "about 420 paid" in run.err
    poc(*command, "--duration=185").assert_error("duration 120, not 185")
    assert poc(*command, "--retry").json["best"]["paid_nonces"] == 400
    stored["subject"]["dist_threshold"] = "0.02"
    STATE.write_text(json.dumps(stored))
    poc(*command).assert_error("dist_threshold '0.02', not 0.02")


@pytest.mark.slow
def test_real_servers_are_measured_or_discarded(poc, tiny_model, save, monkeypatch):
    model = tiny_model("llama")
    for name, value in (FORKED | ONE_PROCESS | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    reference = save("reference", Oracle(model).artifacts(range(32), **CHALLENGE))
    wrong = "--hf-overrides '{\"rms_norm_eps\": 10.0}'"
    command = ["tune", model, "--reference", reference, "--duration=2", "--json"]
    command += ["--p-mismatch=0.1", *tries("--max-num-seqs many", wrong)]
    before = set(psutil.Process().children(recursive=True))

    run = poc(*command, "--budget=0.02", "--", *SMALL)
    assert (run.code, run.json["complete"], run.json["trials"]) == (1, False, [])
    assert set(psutil.Process().children(recursive=True)) <= before

    run = poc(*command, "--", *SMALL)
    first, broken, cheap = run.json["trials"]
    assert (run.code, run.json["best"]["args"]) == (0, first["args"]), run.err
    assert first["nonces_per_minute"] == 30 * first["paid_nonces"] > 0
    assert first["evidence"].startswith("0 of 32")
    assert "argument --max-num-seqs" in broken["evidence"]
    assert cheap["evidence"].startswith("fails the reference: 32 of 32")
    assert set(psutil.Process().children(recursive=True)) <= before

    monkeypatch.setattr(trial, "serving", None)
    assert poc(*command, "--", *SMALL).json == run.json
    assert Setting.parse(first["args"]).flags.items() >= flags.parse(SMALL).items()
