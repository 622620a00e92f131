"""A refusal must not pass a model because upstream renamed what it looks for."""

from types import SimpleNamespace

import pytest
from torch import nn

from vllm.model_executor.models import ModelRegistry
from vllm.poc.engine.refusals import check_model


def model_with_state(state_name, **fields):
    state = type(state_name, (), {"prepare_inputs": None})
    return type(
        "Model", (nn.Module,), fields | {"get_model_state_cls": lambda _: state}
    )()


def qwen4(ple_layer_ids):
    text = SimpleNamespace(ple_layer_ids=ple_layer_ids)
    config = SimpleNamespace(get_text_config=lambda: text)
    return model_with_state("Qwen4ExpModelState", config=config)


def test_a_renamed_class_stops_every_model(monkeypatch):
    monkeypatch.delitem(ModelRegistry.models, "MiMoForCausalLM")
    with pytest.raises(RuntimeError, match="must refuse MiMoForCausalLM"):
        check_model(nn.Module())


def test_a_subclass_of_a_refused_class_is_refused():
    refused = type("MiMoForCausalLM", (nn.Module,), {})
    with pytest.raises(ValueError, match="final norm"):
        check_model(type("Tuned", (refused,), {})())


def test_an_unknown_maker_of_inputs_is_refused():
    with pytest.raises(ValueError, match="RenamedState makes inputs of its own"):
        check_model(model_with_state("RenamedState"))


@pytest.mark.parametrize("renamed", ["token_lookback_depth", "decoder_replay_layers"])
def test_a_renamed_attribute_stops_the_model_that_had_it(renamed):
    fields = {"token_lookback_depth": 0, "decoder_replay_layers": None}
    check_model(model_with_state("DeepseekV41ModelState", **fields))
    del fields[renamed]
    with pytest.raises(AttributeError, match=renamed):
        check_model(model_with_state("DeepseekV41ModelState", **fields))


def test_qwen4_is_refused_only_with_n_gram_layers():
    check_model(qwen4([]))
    with pytest.raises(ValueError, match="earlier tokens"):
        check_model(qwen4([2]))
