import pytest

from vllm.config import KVTransferConfig
from vllm.config.poc import PocConfig
from vllm.engine.arg_utils import EngineArgs


@pytest.fixture
def configure(tiny_model):
    def configure(poc=None, **args):
        args = {"max_model_len": 256, "max_num_batched_tokens": 1024} | args
        poc_config = PocConfig(**poc or {})
        return EngineArgs(
            tiny_model("qwen3"), poc_config=poc_config, **args
        ).create_engine_config()

    return configure


@pytest.mark.parametrize(("asked", "given"), [(0, 512), (64, 64), (10**6, 1024)])
def test_a_step_fits_the_engines_budget(configure, asked, given):
    assert configure({"step_tokens": asked}).poc_config.step_tokens == given


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"runner": "pooling"}, "do not generate text"),
        ({"scheduler_cls": "my.Scheduler"}, "another scheduler class"),
        ({"compilation_config": {"mode": 1}}, "STOCK_TORCH_COMPILE"),
        (
            {
                "kv_transfer_config": KVTransferConfig(
                    "ExampleConnector", kv_role="kv_both"
                )
            },
            "KV connectors",
        ),
        (
            {"poc": {"seq_len": 256}},
            "--poc-seq-len must be below the context length, 256",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(configure, args, name):
    with pytest.raises(ValueError, match=name):
        configure(**args)
