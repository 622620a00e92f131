"""How `VLLM_POC_PROFILE=gonka` (the profile) adapts the server's arguments.

Hosts write their launch commands for the Gonka network's own build of vLLM. The profile
accepts those commands here too, so one node configuration starts either engine.
"""

import argparse
import os
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.fork.registry import under_profile
from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

_WORKER_EXTENSION = "gonka_poc.worker.PoCWorkerExtension"
_OLD_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
# The network's images set these, and neither its vLLM release nor ours reads them.
_UNREAD_VARIABLES = (
    "VLLM_MQ_MAX_CHUNKS",
    "VLLM_PYTHON_PATH",
    "VLLM_RUNNER_TIMEOUT",
    "VLLM_USE_FLASHINFER_MOE_FP4",
    "VLLM_USE_FLASHINFER_MOE_FP8",
)
_FORCE_MQA = "sparse_mla_force_mqa"
_GLM_KERNELS = {
    "kda_prefill_backend": "triton",
    "kda_decode_backend": "triton",
    "decode_backend": "stock",
}


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    if not under_profile():
        return
    parser.add_argument("--gonka-poc-block-prefixes", nargs="*", help=argparse.SUPPRESS)

    # After parsing, a `sparse_mla_force_mqa: false` that the host wrote looks the same
    # as the default. The flag's text is kept too, to tell the two apart.
    action: Any = parser._option_string_actions["--attention-config"]
    parse = action.type
    texts: list[str] = []

    def parse_and_keep(text: str) -> Any:
        texts[:] = [text]
        return parse(text)

    action.type = parse_and_keep
    parser.set_defaults(attention_config_texts=texts)


def resolve_cli_args(args: argparse.Namespace) -> None:
    """Drop what only the network's engine understands."""
    if not under_profile():
        if name := envs.VLLM_POC_PROFILE:
            raise ValueError(f"VLLM_POC_PROFILE must be 'gonka' or unset, not {name!r}")
        return
    if args.worker_extension_cls == _WORKER_EXTENSION:
        args.worker_extension_cls = ""
    for name in _UNREAD_VARIABLES:
        os.environ.pop(name, None)
    if (value := os.environ.pop(_OLD_RUNNER, "1")) != "1":
        logger.warning(
            "Ignoring %s=%r: this vLLM has only the V2 model runner.",
            _OLD_RUNNER,
            value,
        )
    if args.gonka_poc_block_prefixes is not None:
        logger.info(
            "Ignoring --gonka-poc-block-prefixes: a round closes every inference route."
        )
    if not isinstance(args.additional_config, dict):
        return
    extra = args.additional_config = dict(args.additional_config)
    if extra.pop("gonka_poc", None):
        logger.info(
            "Ignoring gonka_poc in --additional-config: each request gives its own "
            "lengths, and the engine sizes its batches."
        )
    if args.attention_config_texts and _FORCE_MQA in args.attention_config_texts.pop():
        extra[_FORCE_MQA] = args.attention_config.sparse_mla_force_mqa


def choose_kernels(config: "VllmConfig") -> None:
    """Give GLM the kernels that the network's validators run.

    This release's defaults round differently. In prefill alone, that more than doubles
    the number of the decode scheme's points that differ from the validators'. A setting
    that the host gave is kept.
    """
    extra = config.additional_config
    if not (under_profile() and isinstance(extra, dict)):
        return
    force_mqa = extra.pop(_FORCE_MQA, True)
    if any(name.startswith("Glm5Next") for name in config.model_config.architectures):
        config.attention_config.sparse_mla_force_mqa = force_mqa
        chosen = {key: extra.setdefault(key, v) for key, v in _GLM_KERNELS.items()}
        settings = (chosen | {_FORCE_MQA: force_mqa}).items()
        logger.info("GLM runs with %s.", ", ".join(f"{k}={v}" for k, v in settings))
