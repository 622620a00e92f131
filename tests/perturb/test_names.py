"""Members' names, without an engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.perturb.loaded import configure
from vllm.config import LoRAConfig
from vllm.config.perturb import PerturbConfig, with_members
from vllm.config.poc import PocConfig
from vllm.exceptions import VLLMValidationError
from vllm.perturb.members import names
from vllm.perturb.state import Term


def table(members=2):
    return names.MemberNames(["org/model", "alias@2"], PerturbConfig(members=members))


@given(st.integers(0, 2**64 - 1), st.floats(0, 1000), st.booleans())
def test_a_name_gives_back_the_numbers_that_python_printed(seed, sigma, negate):
    name = f"alias@2@seed={seed},sigma={sigma}" + ",negate" * negate
    assert table().accepts(name)
    request = table().adapter_of(name)
    assert names.parse(request.lora_path) == Term(seed=seed, sigma=sigma, negate=negate)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("seed=7", "'sigma': Field required"),
        ("seed=7,sgima=1", "'sgima'"),
        ("seed=7,sigma=0,001", "'001'"),
        ("seed=7;sigma=1", "'sigma'"),
        ("seed=7,seed=8,sigma=1", "'seed' is given twice"),
        ("seed=-1,sigma=1", "'seed'"),
        (f"seed={2**64},sigma=1", "'seed'"),
        ("seed=1.5,sigma=1", "'seed'"),
        ("seed=7,sigma=nan", "finite"),
        ("seed=7,sigma=-1", "'sigma'"),
        ("seed=7,sigma=1,negate=perhaps", "'negate'"),
        ("seed=7,sigma=1,rank=2", "--perturb-rank is 1"),
        ("seed=7,sigma=1" + " " * 200, "longer than 200"),
        ("seed=7,sigma=1,\ud800", "ASCII"),
        ("", ""),
    ],
    ids=ascii,
)
def test_a_malformed_name_is_told_its_mistake_and_the_form(settings, cause):
    with pytest.raises(VLLMValidationError) as caught:
        table().accepts(f"base@{settings}")
    assert cause.encode() in str(caught.value).encode()
    assert names.FORM in str(caught.value)


def test_other_names_are_left_to_upstream():
    for name in (None, "", "org/model", "alias@2", "other@seed=7,sigma=1"):
        assert not table().accepts(name)
    without = table(0)  # Such a server may have real adapters.
    assert not without.accepts("org/model@v2")
    assert not without.accepts("base")
    with pytest.raises(VLLMValidationError, match="start it with --perturb-members"):
        without.accepts("base@seed=7,sigma=1")


def test_a_name_keeps_its_id_while_in_use_and_old_names_are_forgotten(monkeypatch):
    monkeypatch.setattr(names, "_NUM_REMEMBERED", 8)
    members = table()

    def id_of(seed):
        return members.adapter_of(f"base@seed={seed},sigma=1").lora_int_id

    ids = {id_of(each) for seed in range(100) for each in (0, seed)}
    assert len(ids) == 100
    assert id_of(1) not in ids


def test_members_refuse_the_flags_that_they_cannot_work_with():
    with pytest.raises(ValueError, match="--enable-lora"):
        with_members(PerturbConfig(members=2), LoRAConfig())
    with pytest.raises(ValueError, match="--perturb-noise counter"):
        with_members(PerturbConfig(members=2, noise="randopt"), None)


@pytest.mark.parametrize(
    "voting", [{"poc_config": PocConfig()}, {"enable_replay": True}]
)
def test_a_host_that_votes_takes_no_members_on_experts(tiny_model, voting):
    members = PerturbConfig(members=2, exclude=["*.experts.*"])
    with pytest.raises(ValueError, match="would change proofs and votes"):
        configure(tiny_model("qwen3_moe"), perturb_config=members, **voting)
