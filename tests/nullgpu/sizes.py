"""Print the sizes that the profile gives each model at its real depth."""

import json
import sys
from dataclasses import replace
from unittest.mock import patch

from tests.nullgpu.models import DEEPSEEK, GLM, MINIMAX
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.gonka import sizes
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

_GLM_LAYERS = {
    "num_hidden_layers": 45,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 11
    + ["linear_attention"],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
}
# A model, its depth, roughly its checkpoint's bytes, and the H100s that hold it.
LAUNCHES = [
    (MINIMAX, {"num_hidden_layers": 62}, 230e9, 4),
    (
        DEEPSEEK,
        {"num_hidden_layers": 43, "compress_ratios": [0, 0] + [4, 128] * 20 + [4]},
        160e9,
        4,
    ),
    (GLM, {"text_config": GLM.config["text_config"] | _GLM_LAYERS}, 320e9, 8),
]

chosen = {}
for model, depth, num_bytes, num_devices in LAUNCHES:
    folder = replace(model, config=model.config | depth).save()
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
