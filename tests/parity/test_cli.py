"""`vllm parity` itself. The slow tests need the plain install of `make stock`."""

import json
import re
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.data import ROOT
from tests.support.processes import is_alive
from tests.support.receiver import wait_until
from tests.support.server import (
    FORKED,
    ONE_PROCESS,
    SHARED_CORES,
    SMALL,
    Server,
    free_port,
)
from vllm.fork.commands.report import CommandError, Exit
from vllm.parity import cli, installs, prompts
from vllm.parity.compare import Answer, compare
from vllm.parity.findings import Findings

STOCK = ROOT / ".venv-stock/bin"


@pytest.fixture
def parity(capsys):
    def run(*argv):
        return cli.main(list(map(str, argv))), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reference-python", sys.executable], "reference is in fact this fork"),
        (["--reference-python", "/nowhere/python"], "`make stock` builds one"),
        (["--reference-python", "/bin/true"], "not a Python that has vLLM"),
        (["--reference-url", "localhost:8000"], "must be like http://"),
        (["--prompts", "/nowhere/prompts"], "cannot read /nowhere/prompts"),
        (["--states", "idle,asleep"], "must be some of idle,mining,restored"),
        (["--max-tokens", "0"], "a whole number from 1"),
    ],
)
def test_a_mistake_is_an_error_and_not_a_verdict(parity, flags, message):
    code, out, err = parity("model", *flags)
    assert (code, out) == (Exit.ERROR, "")
    assert message in err


def test_a_reference_that_is_down_is_named(parity):
    code, _, err = parity("model", f"--reference-url=http://127.0.0.1:{free_port()}")
    assert code == Exit.ERROR
    assert "no answer from the reference" in err


def test_a_running_fork_is_no_reference(parity, served):
    flags = f"--reference-url={served.url}/v1", "--reference-api-key=tml-key"
    code, _, err = parity(served.model, *flags)
    assert code == Exit.ERROR
    assert "reference is in fact this fork (0." in err
    assert f"serves {served.model}, not other" in parity("other", *flags)[2]


def test_a_server_that_dies_shows_why_and_leaves_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nsleep 600 &\necho no memory, says $!\nexit 3\n")
    python.chmod(0o755)
    with (
        pytest.raises(CommandError, match="exited with 3 at start-up") as caught,
        installs.serving("fork", python, "model", [], timeout=60),
    ):
        pass
    worker = int(re.search(r"no memory, says (\d+)", caught.value.more_lines[0])[1])
    wait_until(
        lambda: (
            not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie"
        )
    )


@pytest.mark.parametrize(("allowed", "verdict"), [(False, "FAIL"), (True, "PASS")])
def test_the_table_shows_a_near_tie_which_passes_only_if_allowed(
    allowed, verdict, capsys
):
    logprobs = [{5: -0.5}, {6: -1.0, 7: -1.125}]
    row = compare(Answer([1], [5, 6], logprobs), Answer([1], [5, 7], logprobs), 0.25)
    found = Findings(
        "m", "1", "1+poc.1", ["\x1b[2Jhi"], allowed, states={"idle": [row]}
    )
    assert found.report().show(False) == Exit[verdict]
    table = capsys.readouterr().out.strip()
    assert re.search(r"1 +\\x1b\[2Jhi +2/2 +near-tie +1 +1 ", table)
    assert "reference  5 | 6  gap 0.125" in table
    assert table.endswith(
        f"{verdict}: 0 of 1 exact (0.0%), agreement prefix min 1, mean 1.0"
    )


@pytest.mark.slow
def test_the_fork_is_exact_in_every_state(parity, tiny_model, monkeypatch):
    for name, value in (
        FORKED | ONE_PROCESS | SHARED_CORES | {"GLOO_SOCKET_IFNAME": "lo"}
    ).items():
        monkeypatch.setenv(name, value)
    events, serving = [], installs.serving

    @contextmanager
    def watched(name, *args):
        others = set(psutil.Process().children(recursive=True))
        with serving(name, *args) as engine:
            own = set(psutil.Process().children(recursive=True)) - others
            events.append((name, bool(own)))
            yield engine
        events.append((name, any(map(is_alive, own))))

    monkeypatch.setattr(installs, "serving", watched)
    code, out, err = parity(
        tiny_model("qwen3"),
        f"--reference-python={STOCK / 'python'}",
        "--max-tokens=16",
        "--json",
        *SMALL,
    )
    assert code == Exit.PASS, out + err
    assert events == [(n, up) for n in ("reference", "fork") for up in (True, False)]
    report = json.loads(out)
    assert "+stock" in report["reference_version"]
    assert list(report["states"]) == ["idle", "mining", "restored"]
    for state in report["states"].values():
        assert len(state["prompts"]) == len(prompts.BUILT_IN)
        assert state["summary"] == {
            "exact_fraction": 1,
            "min_agreement_prefix": 16,
            "mean_agreement_prefix": 16,
        }


@pytest.fixture(scope="module")
def fork(tiny_model):
    """Unlike the shared server, it samples with stock's noise."""
    flags = "--enable-poc", "--enable-perturb", "--enable-replay", "--block-size=32"
    with Server(tiny_model("qwen3"), *flags, env=ONE_PROCESS) as server:
        yield server


@pytest.fixture(scope="module")
def stock(fork):
    with Server(
        fork.model, "--block-size=32", env=FORKED | ONE_PROCESS, bin_dir=STOCK
    ) as server:
        yield server


@pytest.mark.slow
def test_a_perturbed_model_fails(parity, fork, stock):
    urls = f"--reference-url={stock.url}", f"--url={fork.url}"
    argv = fork.model, *urls, "--max-tokens=16"
    assert parity(*argv)[0] == Exit.PASS
    fork.ok("/perturb", {"seed": 1, "sigma": 0.02})
    try:
        code, out, _ = parity(*argv, "--allow-near-ties", "--json")
    finally:
        fork.ok("/reset")
    assert code == Exit.FAIL
    rows = json.loads(out)["states"]["idle"]["prompts"]
    faults = [row for row in rows if row["outcome"] == "disagreement"]
    assert faults
    for row in faults:
        split = row["first_divergence"] - row["window_start"]
        ours, theirs = (row[side]["ids_around_split"] for side in ("fork", "reference"))
        assert ours[:split] == theirs[:split]
        assert ours[split] != theirs[split]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"seed": -(2**63)},
        {"seed": 2**63 - 2, "n": 2},
        {"seed": 2**32, "top_p": 1e-300},
        {"seed": 0, "temperature": 1e-3, "repetition_penalty": 1e30},
        {"seed": -5, "n": 3, "allowed_token_ids": [2, 64, 65], "bad_words": ["aa"]},
    ],
)
def test_sampled_requests_near_the_guards_keep_stocks_tokens(fork, stock, fields):
    def tokens(server):
        body = server.completion("Hello there", 8, **{"temperature": 1} | fields)
        return [c["token_ids"] for c in server.ok("/v1/completions", body)["choices"]]

    assert tokens(fork) == tokens(stock)
