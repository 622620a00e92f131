"""Print the sizes that the profile gives each model at its real depth."""

import json
import sys
from dataclasses import replace
from unittest.mock import patch

from tests.nullgpu.models import MODELS, REAL_DEPTHS
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.gonka import sizes
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

# Roughly each checkpoint's bytes, and the H100s that hold it.
LAUNCHES = {"minimax": (230e9, 4), "deepseek": (160e9, 4), "glm": (320e9, 8)}

chosen = {}
for name, (num_bytes, num_devices) in LAUNCHES.items():
    model = MODELS[name]
    folder = replace(model, config=model.config | REAL_DEPTHS[name]).save()
    flags = [f"--model={folder}", f"-tp={num_devices}", *model.flags]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    validate_parsed_serve_args(args)
    with patch.object(sizes, "weight_bytes", return_value=num_bytes):
        engine_args = AsyncEngineArgs.from_cli_args(args)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    chosen[model.name] = [
        config.poc_config.step_tokens,
        config.scheduler_config.max_num_scheduled_tokens,
        config.compilation_config.max_decode_cudagraph_capture_requests,
    ]
json.dump(chosen, sys.stdout)
