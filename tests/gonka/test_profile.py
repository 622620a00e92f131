"""Launches that were written for the network's own engine."""

import json
import os
from unittest import mock

import pytest
import transformers

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.layers.quantization.utils.humming.priority import (
    prioritize_humming,
)
from vllm.utils.argparse_utils import FlexibleArgumentParser

IMAGE_VARIABLES = {
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_USE_FLASHINFER_MOE_FP4": "1",
    "VLLM_USE_FLASHINFER_MOE_FP8": "1",
    "VLLM_MQ_MAX_CHUNKS": "64",
    "VLLM_RUNNER_TIMEOUT": "3600",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
SIZES = {"poc_max_batch_size": 8, "poc_seq_len": 256, "poc_max_tokens": 256}
IMAGE_FLAGS = [
    *("--gonka-poc-block-prefixes", "/v1/chat/completions", "/v1/completions"),
    *("--additional-config", json.dumps({"gonka_poc": SIZES, "mine": 1})),
    *("--worker-extension-cls", "gonka_poc.worker.PoCWorkerExtension"),
]


@pytest.fixture
def configure():
    def configure(model, *flags, **env):
        os.environ.update({"VLLM_POC_PROFILE": "gonka"} | env)
        flags = ["--model", str(model), "--max-model-len=256", *flags]
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
        validate_parsed_serve_args(args)
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()

    # Configuring GLM sets variables too, which no later server may inherit.
    with mock.patch.dict(os.environ):
        yield configure


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    names = ["Glm5NextForConditionalGeneration"]
    transformers.Glm5NextConfig(architectures=names).save_pretrained(folder)
    return folder


def kernels(config):
    backend = config.additional_config.get("kda_prefill_backend")
    return backend, config.attention_config.sparse_mla_force_mqa


def test_the_images_launch_configures_and_pins_no_length(configure, tiny_model):
    config = configure(tiny_model("qwen3"), *IMAGE_FLAGS, **IMAGE_VARIABLES)
    assert config.additional_config == {"mine": 1}
    assert config.parallel_config.worker_extension_cls == ""
    assert config.poc_config.seq_len is None
    assert kernels(config) == (None, False)
    assert IMAGE_VARIABLES.keys() & os.environ == {"VLLM_ALLOW_INSECURE_SERIALIZATION"}


def test_without_the_profile_upstream_answers_as_before(configure, tiny_model):
    with pytest.raises(ValueError, match="no longer supported"):
        configure(tiny_model("qwen3"), VLLM_POC_PROFILE="", **IMAGE_VARIABLES)
    with pytest.raises(SystemExit):
        configure(tiny_model("qwen3"), *IMAGE_FLAGS, VLLM_POC_PROFILE="")


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, ("triton", True)),
        (["--kda-prefill-backend=auto", "-ac", "{}"], {}, ("auto", True)),
        (["-ac.sparse_mla_force_mqa=false"], {}, ("triton", False)),
        (["--enable-poc"], {"VLLM_POC_PROFILE": ""}, (None, False)),
    ],
)
def test_glm_gets_the_networks_kernels_unless_the_host_chooses(
    configure, glm, flags, env, expected
):
    config = configure(
        glm, "--language-model-only", "--no-enable-prefix-caching", *flags, **env
    )
    assert kernels(config) == expected
    is_pinned = "VLLM_POC_PROFILE" not in env
    assert (config.additional_config.get("decode_backend") == "stock") == is_pinned


@pytest.mark.parametrize(("profile", "first"), [("gonka", "Marlin"), ("", "Humming")])
def test_hopper_keeps_marlin_under_the_profile(monkeypatch, profile, first):
    monkeypatch.setenv("VLLM_POC_PROFILE", profile)
    kernels = [type(name, (), {}) for name in ("Marlin", "Humming")]
    assert prioritize_humming(kernels, 90)[0].__name__ == first
