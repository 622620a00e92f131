"""`GET /v1/poc/launch`: how this server was started, for the self-test to compare.

It reports only numbers, switches and plain words, so it reveals no key, path or URL.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from enum import Enum
from typing import Any

from fastapi import APIRouter, Request

from vllm import envs
from vllm.config import VllmConfig
from vllm.config.poc import PocConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.common.startup import redact_sensitive_args
from vllm.poc import hardware
from vllm.utils.argparse_utils import FlexibleArgumentParser

_NESTED = ("attention_config", "compilation_config", "kernel_config")
_WORD = re.compile(r"[\w.+-]{1,64}")

router = APIRouter(tags=["Proof of Compute"])


def _named(args: Namespace) -> Iterator[tuple[str, Any]]:
    for name, value in redact_sensitive_args(vars(args)).items():
        if name in _NESTED and value is not None:
            for field in fields(value):
                yield f"{name}.{field.name}", getattr(value, field.name)
        else:
            yield name, value


def _plain(args: Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in _named(args):
        if value is None or isinstance(value, int | float):
            found[name] = value
        elif isinstance(value, Enum):
            found[name] = value.name
        elif isinstance(value, str) and _WORD.fullmatch(value):
            found[name] = value
    return found


def _chosen(config: VllmConfig) -> dict[str, Any]:
    """What the engine, a variable or the profile fills in where no flag is given."""
    extra = config.additional_config
    scheduler, attention = config.scheduler_config, config.attention_config
    return {
        "max_model_len": config.model_config.max_model_len,
        "quantization": config.model_config.quantization,
        "poc_priority": PocConfig.of(config).priority,
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "attention_config.sparse_mla_force_mqa": attention.sparse_mla_force_mqa,
        "kda_prefill_backend": (
            extra.get("kda_prefill_backend") if isinstance(extra, dict) else None
        ),
    }


@router.get("/v1/poc/launch")
def launch(request: Request) -> dict[str, Any]:
    """The server's device, its settings, and which of them differ from the defaults."""
    config = request.app.state.engine_client.vllm_config
    settings = _plain(request.app.state.args)
    defaults = _plain(make_arg_parser(FlexibleArgumentParser()).parse_args([]))
    return {
        "device": config.device_config.device_type,
        "has_gpu": hardware.has_gpu(),
        "profile": bool(envs.VLLM_POC_PROFILE),
        "settings": settings | _chosen(config),
        "given": [k for k, v in settings.items() if k in defaults and v != defaults[k]],
    }
