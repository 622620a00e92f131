"""Record how upstream lays out the KV cache of each of the network's models.

Run `.venv-cuda/bin/python -m benchmarks.window.record` after an upgrade. Each model is
loaded on the null GPU at its real depth, with few experts, and is never run.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tests.nullgpu.card import Card
from tests.nullgpu.models import MODELS, REAL_DEPTHS
from tests.nullgpu.server import kernel_env

LAYOUTS = Path(__file__).with_name("layouts.json")
# GLM's layout depends on the size of its states, so it gets one of four ranks' heads.
_SMALLER = {"num_local_experts": 8, "n_routed_experts": 8, "linear_num_heads": 16}


class _Planned(Exception):
    pass


def _layout(name: str) -> dict[str, Any]:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor
    from vllm.v1.kv_cache_interface import MambaSpec

    model = MODELS[name]
    shape = model.config | REAL_DEPTHS[name]
    shape.get("text_config", shape).update(_SMALLER)
    flags = [f"--model={replace(model, config=shape).save()}", *model.flags]
    flags += ["--load-format=dummy", "--enforce-eager"]
    flags += ["--max-num-batched-tokens=32768", "--max-model-len=32768"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()

    class Unrun(Executor.get_class(config)):  # type: ignore[misc]
        def determine_available_memory(self) -> list[int]:
            return [40 << 30]

        def initialize_from_config(self, caches: list[Any]) -> None:
            raise _Planned(caches[0])

    try:
        EngineCore(config, Unrun, collect_stats=False)
    except _Planned as planned:
        [cache] = planned.args
    return {
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "block_size": config.cache_config.block_size,
        "scheduler_block_size": resolve_kv_cache_block_sizes(cache, config)[0],
        "cache": {
            "hash_block_size": cache.hash_block_size,
            "cache_hit_alignment_tokens": cache.cache_hit_alignment_tokens,
            "prefix_cache_retention_interval": cache.prefix_cache_retention_interval,
        },
        "groups": [
            {
                "manager": group.manager_cls.__name__,
                "params": asdict(group.manager_config.params),
                "block_size": group.block_size,
                "is_recurrent": isinstance(group.distinct_specs[0], MambaSpec),
            }
            for group in cache.kv_cache_groups
        ],
    }


def main() -> None:
    if "LD_PRELOAD" in os.environ:
        layouts = json.loads(LAYOUTS.read_text()) if LAYOUTS.exists() else {}
        layouts[sys.argv[1]] = _layout(sys.argv[1])
        LAYOUTS.write_text(json.dumps(layouts, indent=1) + "\n")
        return
    for name in sys.argv[1:] or MODELS:
        card = Card()
        env = os.environ | card.env | kernel_env(card)
        subprocess.run([sys.executable, "-m", __spec__.name, name], env=env, check=True)


if __name__ == "__main__":
    main()
