"""`patches/pinned.toml` is true of the installed upstream, and complete."""

import ast
import re

import pytest

from tools import pins
from tools.common import BuildError
from vllm import ModelRegistry
from vllm.poc.engine.refusals import _NORM_IN_THE_HEAD

ROW = "v1/core/sched/scheduler.py:Scheduler.schedule"


def test_the_pins_are_current():
    assert pins.read() == pins.current(), "if the change is right, run `make pins`"


def test_a_pin_has_its_signature_and_lasts_only_while_we_mention_it(monkeypatch):
    unused = ROW.removesuffix("schedule") + "_build_kv_connector_meta"
    monkeypatch.setattr(pins, "read", lambda: {"names": {ROW: "", unused: ""}})
    [(row, signature)] = pins.current()["names"].items()
    assert (row, signature.startswith("(self")) == (ROW, True)


def test_a_name_that_upstream_has_moved_is_named(monkeypatch):
    moved = ROW.replace("Scheduler", "Planner")
    monkeypatch.setattr(pins, "read", lambda: {"names": {moved: ""}})
    with pytest.raises(BuildError, match=f"no longer has: {moved}"):
        pins.current()


def test_an_override_is_pinned_though_its_base_is_named_through_a_module():
    row = "entrypoints/openai/responses/serving.py:OpenAIServingResponses"
    assert row + ".create_responses" in pins.current()["overrides"]


def our_nodes():
    return (node for module in pins.our_modules() for node in ast.walk(module))


def test_each_architecture_that_we_name_is_registered():
    named = {
        node.value
        for node in our_nodes()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.fullmatch(r"\w+For(CausalLM|ConditionalGeneration)", node.value)
    }
    named |= set(_NORM_IN_THE_HEAD)
    assert named - set(ModelRegistry.get_supported_archs()) == set()


# Private names of Python, torch and starlette, and our compiled or vendored modules.
NOT_UPSTREAMS = re.compile(
    r"_(asdict|buffers|exit|fields|is_a\w+|modules|option_string_actions|parameters"
    r"|replace|schema|to_copy|custom_ops|poc_C|ArgumentGroup|SubParsersAction)"
)


def test_no_private_name_is_left_out():
    """A private name that we read and never define must be pinned."""
    used, ours = set(), set()
    for node in our_nodes():
        if isinstance(node, ast.Attribute):
            is_self = isinstance(node.value, ast.Name) and node.value.id == "self"
            is_ours = is_self and isinstance(node.ctx, ast.Store)
            (ours if is_ours else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ClassDef | ast.Module):
            ours |= pins.members(node).keys() - pins.attributes(node)
    added = "\n".join(pins.added_lines())
    ours.update(re.findall(r"(?m)^    (?:def )?(_\w+)[:(]", added))
    pinned = map(pins.name_of, pins.read()["names"])
    private = {name for name in used - ours if re.fullmatch(r"_[^_]\w*", name)}
    assert {n for n in private - set(pinned) if not NOT_UPSTREAMS.fullmatch(n)} == set()
