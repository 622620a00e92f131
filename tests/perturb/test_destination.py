"""An export is whole, or leaves nothing behind."""

import os
import signal
import stat
import subprocess
import sys

import pytest

from tests.support.processes import files_limited_to
from tests.support.receiver import wait_until
from vllm.perturb.export import cli, destination
from vllm.perturb.export.remote import RemoteWeights

KILLED = """
import os, pathlib, signal, sys
from vllm.perturb.export.destination import new_folder
with new_folder(pathlib.Path(sys.argv[1]), "") as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def export(server, tmp_path):
    options = [f"--server={server.url}", "--api-key=tml-key"]
    return lambda name: cli.main(
        ["export", server.model, f"{tmp_path}/{name}", *options]
    )


@pytest.mark.parametrize("name", ["new/out", "."])
def test_files_get_the_modes_of_the_umask(export, tmp_path, name):
    before = os.umask(0o027)
    try:
        assert export(name) == 0
    finally:
        os.umask(before)
    assert [*(tmp_path / name).glob("*.safetensors")]
    assert not [*tmp_path.rglob(".*")]
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640)


@pytest.mark.parametrize("cut", ["config.json", "model.safetensors"])
def test_a_full_disk_is_named_and_leaves_nothing(server, export, tmp_path, capsys, cut):
    with files_limited_to(os.path.getsize(f"{server.model}/{cut}") // 2):
        assert export("new/out") == 1
    error = capsys.readouterr().err
    assert "nothing was exported" in error
    assert "File too large" in error
    assert ("cannot write the weights" in error) == (cut != "config.json")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=str)
def test_a_signal_leaves_nothing(export, tmp_path, monkeypatch, capsys, number):
    def interrupt(*_):
        assert os.listdir(tmp_path)
        signal.raise_signal(number)

    monkeypatch.setattr(RemoteWeights, "read", interrupt)
    before = signal.getsignal(number)
    assert export("out") == 1
    assert "interrupted" in capsys.readouterr().err
    assert (os.listdir(tmp_path), signal.getsignal(number)) == ([], before)


def test_a_command_that_is_killed_leaves_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-P", "-c", KILLED, tmp_path / "out"])
    assert done.returncode == -signal.SIGKILL
    wait_until(lambda: not os.listdir(tmp_path))


def test_files_that_came_meanwhile_are_not_replaced(tmp_path):
    def export():
        with destination.new_folder(tmp_path, "config.json") as folder:
            (folder / "config.json").write_text("ours")
            (tmp_path / "config.json").write_text("theirs")

    with pytest.raises(ValueError, match="no longer an empty folder"):
        export()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_the_destination_is_checked_before_a_model_loads(tmp_path, capsys):
    (tmp_path / "file").touch()
    argv = ["export", "no-model", f"{tmp_path}/file/out", "--seed=1", "--sigma=1"]
    assert cli.main(argv) == 1
    assert "Not a directory" in capsys.readouterr().err
