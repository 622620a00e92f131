"""The parts of `make gpu-kit` that can go stale. Its rehearsal is too long for here."""

import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

import vllm
from tools import upstream
from tools.common import ROOT, BuildError
from tools.gpu_kit import fatbin, pack


@pytest.mark.parametrize(("name", "old", "new"), pack.EDITS)
def test_each_edit_still_finds_its_text(name, old, new, tmp_path):
    root = Path(vllm.__file__).parents[1] if name.startswith("vllm/") else ROOT
    copy = tmp_path / "copy.py"
    copy.write_text((root / name).read_text())
    pack.edit(copy, old, new)
    compile(copy.read_text(), name, "exec")
    with pytest.raises(BuildError, match="has 0 times"):
        pack.edit(copy, "a text that is gone", new)


def test_each_package_that_travels_has_a_version_here():
    assert all(map(version, pack.PACKAGES))


def test_a_cut_library_keeps_its_layout_and_only_its_code_for_sm90():
    with zipfile.ZipFile(upstream.wheel()) as wheel:
        whole = wheel.read("vllm/_flashmla_C.abi3.so")
    filler = fatbin.filler(whole)
    cut = fatbin.cut(whole, filler)
    assert len(cut) == len(whole)
    assert cut.count(0) > whole.count(0)
    num_kept = 0
    for before, after in zip(fatbin.fatbins(whole), fatbin.fatbins(cut), strict=True):
        native = [i.data for i in before.images if i.is_machine_code and i.arch == 90]
        assert after.start == before.start
        assert [i.data for i in after.images] == (native or [filler]) or after == before
        num_kept += len(native)
    assert num_kept


def test_a_kit_that_cannot_travel_with_the_checkout_is_refused(tmp_path):
    (kit := tmp_path / "kit").mkdir()
    with (kit / "archive").open("w") as file:
        file.truncate(pack.LIMIT_BYTES)
    assert "63.0 MiB" in pack.check_size(kit, [])
    with pytest.raises(BuildError, match="over 63 MiB together"):
        pack.check_size(kit, [Path(__file__)])
