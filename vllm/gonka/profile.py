"""The profile, `VLLM_POC_PROFILE=gonka`: every setting that the network needs.

Hosts write their launch commands for the Gonka network's own build of vLLM. The profile
accepts those commands here too, so one node configuration starts either engine. The
features read the settings that it gives, and do not know who gave them.
"""

import argparse
import os
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.fork.conventions import Conventions, conventions
from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

# Each is as on the network's release, since a host that answers otherwise than its
# validators is convicted, or convicts them.
CONVENTIONS = Conventions(
    checks_answers=False,
    honours_grammar_options=False,
    resolves_tool_types=False,
    refuses_unread_fields=False,
    blames_own_limits=True,
    reports_aborts=False,
    clamps_penalty=True,
    guesses_logprobs_mode=True,
    masks_reasoning_ends=False,
    allows_humming=False,
    lax_bodies=True,
    # The network's `batch_size` would fill only one step.
    honours_batch_size=False,
    accepts_model_path=True,
    min_decode_steps=0,
    refuses_debug=True,
    describes_server=True,
    round_notice="PoC generation is active",
)
# A flag or its variable overrides these.
_DEFAULTS = {
    "enable_poc": True,
    "enable_replay": True,
    "sampling_noise": "philox",
    "poc_defaults": {"priority": "poc"},
}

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


def is_on() -> bool:
    return conventions() is CONVENTIONS


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    # A wrong name is reported with the other wrong settings, once they are parsed.
    if envs.VLLM_POC_PROFILE != "gonka":
        return
    parser.set_defaults(**_DEFAULTS)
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
    if not is_on():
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
    if not (is_on() and isinstance(extra, dict)):
        return
    force_mqa = extra.pop(_FORCE_MQA, True)
    if any(name.startswith("Glm5Next") for name in config.model_config.architectures):
        config.attention_config.sparse_mla_force_mqa = force_mqa
        chosen = {key: extra.setdefault(key, v) for key, v in _GLM_KERNELS.items()}
        settings = (chosen | {_FORCE_MQA: force_mqa}).items()
        logger.info("GLM runs with %s.", ", ".join(f"{k}={v}" for k, v in settings))
