"""Whole epochs between real servers under the profile."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.judge.api_node import Round
from tests.judge.epoch import USERS_FIELDS, Network
from tests.judge.ledger import MODEL, Harm, Host
from tests.support.server import ONE_PROCESS, UNCHECKED, Server
from vllm.poc.cli import main

pytestmark = pytest.mark.slow

WINDOW = 12
# Callbacks come about as many times in this window as in the network's.
PROFILE = {"VLLM_POC_PROFILE": "gonka", "POC_CALLBACK_INTERVAL_SEC": "0.2"}


def _in_three_bits(source, path):
    """Four bits move a model of four layers less than the prefill threshold."""
    shutil.copytree(source, path)
    tensors = load_file(path / "model.safetensors")
    for weight in (tensor for tensor in tensors.values() if tensor.dim() == 2):
        step = weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / 3
        weight.copy_((weight / step).round() * step)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return str(path)


@pytest.fixture(scope="module")
def servers(tiny_model, tmp_path_factory):
    """The honest two cut their work into different steps."""
    model = tiny_model("qwen3")
    copy = _in_three_bits(model, tmp_path_factory.mktemp("peer") / "model")
    flags = f"--served-model-name={MODEL}", "--max-num-seqs=16"
    env = PROFILE | ONE_PROCESS
    found = {
        "ada": Server(model, *flags, env=env),
        "bob": Server(model, *flags, "--max-num-batched-tokens=96", env=env),
        "cheat": Server(copy, *flags, env=env | UNCHECKED),
    }
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, found.values()))
        yield found


def _clock_of(servers):
    """The servers' CPU time, so that a busy machine does not move the early share."""
    parents = [psutil.Process(server.process.pid) for server in servers.values()]
    processes = [*parents, *(child for p in parents for child in p.children(True))]
    # The wall's time has a small part in it, so that a window closes on stalled hosts.
    return lambda: (
        sum(sum(p.cpu_times()[:2]) for p in processes) + time.monotonic() / 50
    )


@pytest.mark.parametrize(
    "round_",
    [Round("prefill", 1, seq_len=32), Round("decode", 2, seq_len=16, max_tokens=16)],
    ids=lambda round_: round_.scheme,
)
def test_an_epoch_harms_only_the_quantised_peer(servers, round_):
    hosts = ada, bob, cheat = [Host(key, s.url) for key, s in servers.items()]
    network = Network(hosts, [ada, bob], _clock_of(servers))
    network.epoch(round_, WINDOW)
    ledger = network.ledger
    counts = {key: len(held) for key, held in round_.artifacts.items()}
    print(counts, round_.early_shares, ledger.seen, *ledger.findings, sep="\n")

    assert [each for each in ledger.findings if each.key != cheat.key] == []
    convictions = ledger.against(cheat, Harm.CONVICTION)
    assert sum(cause.startswith(round_.scheme) for cause in convictions) == 2
    assert any(cause.startswith("a replay broke the rule") for cause in convictions)
    assert ledger.seen["voted honest"] == 2
    for form in "whole", "streamed":
        assert ledger.seen[f"replay passed, {form}"] >= 2 * len(USERS_FIELDS)
        assert ledger.seen[f"preempted, {form}"] >= 6
        assert ledger.seen[f"turned away, {form}"] >= 2


@pytest.mark.parametrize(("new", "code"), [("bob", 0), ("cheat", 2)])
def test_an_operators_command_agrees_with_the_judge(servers, capsys, new, code):
    flags = ["--network=glm", "--seq-len=32", "--sample=40", "--chats=6", "--json"]
    flags += ["--chat-tokens=24", "--round", "--duration=2", "--min-ratio=0"]
    assert main(["versus", servers["ada"].url, servers[new].url, *flags]) == code
    checks = json.loads(capsys.readouterr().out.splitlines()[-1])["checks"]
    print(*checks.items(), sep="\n")
    assert checks.pop("paid_nonces")["passed"]
    assert [check["passed"] for check in checks.values()] == [code == 0] * 4
