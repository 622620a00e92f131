"""What commits do to the bits of a real model's weights."""

import hashlib
import random
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.perturb import checkpoints, low_rank
from tests.perturb.loaded import Loaded, differing, state
from vllm.perturb import recipes
from vllm.perturb.errors import Refusal
from vllm.perturb.state import Term, steps_of
from vllm.perturb.weights import placement, rounding

pytestmark = pytest.mark.usefixtures("one_rank")

KINDS = ["float32", "stochastic"]


def terms_of(steps):
    return [{"seed": seed, "sigma": sigma, "rank": rank} for seed, sigma, rank in steps]


def ramp(model, folder):
    """A checkpoint that depends on no random generator."""
    tensors = {
        name: (torch.arange(tensor.numel()).view(tensor.shape) % 251 - 125) / 1024
        for name, tensor in checkpoints.read(model).items()
    }
    return checkpoints.rewrite(model, folder / "ramp", tensors)


def digest_of(tensors):
    raw = (
        tensors[name].view(torch.uint8).numpy().tobytes() for name in sorted(tensors)
    )
    return hashlib.sha256(b"".join(raw)).hexdigest()[:16]


@pytest.mark.parametrize("kind", [*KINDS, "store_base"])
def test_a_hundred_generations_in_bfloat16(tiny_model, kind):
    settings = {"commits": kind} if kind in KINDS else {}
    loaded = Loaded(tiny_model("qwen3"), "bfloat16", include=["*.mlp.*"], **settings)
    before, rng = loaded.read(loaded.coverage.touched), random.Random(0)
    # A step of the dtype is about 2e-4 here.
    lists = [[(2 * n + i, rng.gauss(0, 3e-5), 1) for i in (0, 1)] for n in range(100)]
    loaded.fold(lists, kind)
    terms = terms_of(step for steps in lists for step in steps)
    intended = {n: low_rank.noise(n, t.shape, terms) for n, t in before.items()}
    after = loaded.read(before)
    kept, _ = low_rank.kept(before, after, intended)
    assert 0.99 < kept < 1.01
    if kind != "stochastic":
        for name, change in intended.items():
            exact = before[name] + change
            assert ((after[name] - exact).abs() <= exact.abs() / 128 + 1e-7).all()


@pytest.mark.parametrize(
    ("kind", "digest"),
    [("float32", "c6307420f4cd2d06"), ("stochastic", "30b7eb411b9fb90b")],
)
def test_a_saved_recipe_gives_the_same_bits_for_ever(
    tiny_model, tmp_path, kind, digest
):
    loaded = Loaded(ramp(tiny_model("qwen3_moe"), tmp_path), "bfloat16", commits=kind)
    assert loaded.coverage.fingerprint == "5b099984c3d974d4"
    text = Path(__file__).with_name("commits.json").read_bytes()
    wanted = recipes.history_of(recipes.parse(text))
    assert wanted.digest == "84555a1910fb2169"
    for first in [[], [("reload",)]]:  # The second time, from the checkpoint's files.
        for call in (*first, *wanted.calls(0)):
            loaded.call(*call)
        loaded.call("write", steps_of(wanted.terms))
        assert digest_of(loaded.read(checkpoints.read(loaded.folder))) == digest


@pytest.mark.parametrize("kind", KINDS)
def test_commits_replayed_in_one_pass_give_the_bits_of_one_at_a_time(tiny_model, kind):
    loaded = Loaded(tiny_model("qwen3_moe"), "bfloat16", commits=kind)
    lists = [[(1, 1e-4, 1)], [(2, 1e-4), (3, -2e-4, 2)], [(4, 1e-4, 1)]]
    for number, steps in enumerate(lists, 1):
        assert loaded.call("commit", [steps], number)[0] > 0
    loaded.call("write", [])
    stepwise = {name: tensor.clone() for name, tensor in state(loaded.model).items()}
    loaded.call("reload")
    loaded.call("commit", lists, 1)
    loaded.call("write", [])
    assert not differing(stepwise, state(loaded.model))


@pytest.mark.parametrize("block", [None, 32])
def test_fp8_keeps_a_commit_in_real_units(tiny_model, tmp_path, request, block):
    if block:
        request.getfixturevalue("block_fp8_loads")
    folder = checkpoints.quantise(tiny_model("qwen3"), tmp_path / "fp8", block)
    loaded, tensors = Loaded(folder, "bfloat16"), checkpoints.read(folder)
    fp8 = {name: t for name, t in tensors.items() if t.dtype == checkpoints.FP8}
    first = {name: tensor.clone() for name, tensor in state(loaded.model).items()}

    def real(stored):
        suffix = "_scale_inv" if block else "_scale"
        return {
            name: t.double()
            * checkpoints.spread(tensors[name + suffix], t.shape, block)
            for name, t in stored.items()
        }

    steps = [(1, 5e-4, 1), (2, -5e-4, 2)]  # A step of the dtype is about 4e-3 here.
    loaded.call("commit", [steps], 1)
    loaded.call("write", [])
    intended = {n: low_rank.noise(n, t.shape, terms_of(steps)) for n, t in fp8.items()}
    kept, _ = low_rank.kept(real(fp8), real(loaded.read(fp8)), intended)
    assert 0.99 < kept < 1.01
    loaded.call("reload")
    loaded.call("write", [])
    assert not differing(first, state(loaded.model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, checkpoints.FP8])
@given(st.floats(-448, 448, width=32))
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype, value):
    thresholds = torch.arange(1024) / 1024
    found = rounding.round_by(torch.full((1024,), value), dtype, thresholds).double()
    limits = torch.finfo(dtype)
    step = limits.eps * max(abs(value), limits.smallest_normal, 2.0**-100)
    assert (found - value).abs().max() <= step
    assert abs(found.mean() - value) <= step / 1000
    exact = torch.tensor(value).to(dtype).float().expand(1024)
    if abs(value) > 2.0**-100:
        assert torch.equal(rounding.round_by(exact, dtype, thresholds).float(), exact)


def test_a_float32_base_that_does_not_fit_is_refused(tiny_model, monkeypatch):
    loaded = Loaded(tiny_model("qwen3"), "bfloat16")
    monkeypatch.setattr(placement, "get_available_memory", lambda: 1 << 20)
    with pytest.raises(Refusal, match="see --perturb-commits stochastic"):
        loaded.call("check_commit")


def test_no_roll_back_without_the_checkpoint_that_was_loaded(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    loaded, file = Loaded(str(folder)), folder / "model.safetensors"
    loaded.call("check_reload")
    other = {name: tensor + 1 for name, tensor in checkpoints.read(folder).items()}
    file.unlink()
    with pytest.raises(Refusal, match="cannot be read again"):
        loaded.call("check_reload")
    save_file(other, file)
    with pytest.raises(Refusal, match="files have changed"):
        loaded.call("check_reload")


def test_storing_randopts_noise_keeps_it(tiny_model):
    loaded = Loaded(tiny_model("qwen3"), "bfloat16", noise="randopt")
    before = {name: p.data.clone() for name, p in loaded.model.named_parameters()}
    loaded.fold([[(seed, 3e-5)] for seed in range(3)], "store_base")
    intended = {
        name: sum(
            3e-5 * torch.randn(p.shape, generator=torch.Generator().manual_seed(seed))
            for seed in range(3)
        ).double()
        for name, p in before.items()
        if p.dim() == 2
    }
    stored, recipe = loaded.bits(), loaded.switcher.recipe()
    assert 0.98 < low_rank.kept(before, stored, intended)[0] < 1.02
    loaded.switcher.resume("default")
    loaded.switcher.restore(recipe)
    assert not differing(stored, state(loaded.model))


def test_a_generation_of_16384_has_the_bits_that_it_always_had(tiny_model, tmp_path):
    loaded = Loaded(ramp(tiny_model("qwen3"), tmp_path), include=["*.0.mlp.*"])
    rng = random.Random(0)
    steps = [(rng.getrandbits(64), rng.uniform(-1e-5, 1e-5), 1) for _ in range(16_384)]
    loaded.call("commit", [steps], 1)
    loaded.call("write", [])
    assert digest_of(loaded.read(loaded.coverage.touched)) == "a154226ec53fb5d0"


@pytest.mark.parametrize("label", [None, "step-5"])
def test_an_update_by_other_means_survives(tiny_model, label):
    loaded, term = Loaded(tiny_model("qwen3"), "bfloat16"), Term(seed=1, sigma=0.01)
    switcher, start = loaded.switcher, loaded.switcher.recipe()
    switcher.commit([term])
    loaded.model.lm_head.weight.data[3, 5] = 7
    loaded.engine.version = label or loaded.engine.version
    before, updated = loaded.engine.version, loaded.bits()
    for refused in (
        lambda: switcher.switch(lambda _: []),
        lambda: switcher.commit([term]),
        lambda: switcher.resume("default"),
        switcher.recipe,
    ):
        with pytest.raises(Refusal, match="POST /store_base"):
            refused()
    version = switcher.store_base()["weight_version"]
    assert version == loaded.engine.version
    assert (version == before) == bool(label)
    assert switcher.switch(lambda _: [term])["weight_version"] != version
    assert switcher.switch(lambda _: [])["weight_version"] == version
    with pytest.raises(Refusal, match="going back would undo"):
        switcher.restore(start)
    assert not differing(updated, state(loaded.model))

    switcher.commit([term], if_version=version)
    assert abs(loaded.model.lm_head.weight[3, 5] - 7) < 0.1
    with pytest.raises(Refusal, match="that this server does not hold"):
        Loaded(tiny_model("qwen3"), "bfloat16").switcher.restore(switcher.recipe())
