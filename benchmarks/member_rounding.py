"""How well bfloat16 tells the better of two opposite members, and what limits that.

python -m benchmarks.member_rounding [MODEL] [--pairs 96]
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from vllm import LLM, SamplingParams
from vllm.config.perturb import PerturbConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.perturb.local import LocalWeights
from vllm.perturb.members import hooks

SIGMAS = (1e-4, 3e-4, 1e-3, 5e-3)
TEXTS = ["Peru: Lima", "Two and two is four", "Water is wet", "def f(x):"]
BATCH = 64


def load(model: str, dtype: Any) -> LLM:
    return LLM(
        model,
        perturb_config=PerturbConfig(members=BATCH, journal="off"),
        dtype=dtype,
        max_model_len=64,
        max_num_seqs=BATCH,
        max_num_batched_tokens=512,
        kv_cache_memory_bytes=1 << 29,
        enforce_eager=True,
        distributed_executor_backend="uni",
    )


def gains(llm: LLM, num_pairs: int) -> np.ndarray:
    """For each sigma and seed, a text's logprob less that under the opposite noise."""
    trials = list(product(SIGMAS, range(num_pairs), ("", ",negate")))
    names = [f"base@seed={seed},sigma={sigma}{sign}" for sigma, seed, sign in trials]
    outputs = llm.generate(
        [TEXTS[seed % len(TEXTS)] for _, seed, _ in trials],
        SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False),
        lora_request=LocalWeights.of(llm).members(names),
        use_tqdm=False,
    )
    texts = (filter(None, output.prompt_logprobs or ()) for output in outputs)
    scores = [sum(t.logprob for row in rows for t in row.values()) for rows in texts]
    return np.reshape(scores, (len(SIGMAS), num_pairs, 2)) @ [1, -1]


def inside_the_product(hook: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> Any:
    """The best that members could do: the layer rounds once, with the noise added."""
    y = torch.nn.functional.linear(x.float(), layer.weight.float())
    hook.site.add(y, x, hook.tokens)
    return (y if bias is None else y + bias).to(x.dtype)


def to_nearest(hook: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> Any:
    y = hook.plain(layer, x, bias).float()
    hook.site.add(y, x, hook.tokens)
    return y.to(x.dtype)


def alone(dtype: torch.dtype) -> Callable[..., Any]:
    """In a float32 model, add the noise as it lands on a bfloat16 output.

    The kernel rounds a bfloat16 sum by chance. A float32 one goes to nearest here.
    """

    def call(hook: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> Any:
        y = hook.plain(layer, x, bias)
        moved = y.bfloat16().to(dtype, copy=True)
        hook.site.add(moved, x, hook.tokens)
        return y + (moved.bfloat16().float() - y.bfloat16().float())

    return call


def measure(model: str, dtype: str, num_pairs: int) -> dict[str, np.ndarray]:
    llm = load(model, dtype)
    found = {dtype: gains(llm, num_pairs)}
    if dtype == "float32":
        for title, kind in [("by chance", torch.bfloat16), ("nearest", torch.float32)]:
            with patch.object(hooks._LinearHook, "__call__", alone(kind)):
                found[f"  noise alone, {title}"] = gains(llm, num_pairs // 4)
    else:
        with patch.object(hooks._LinearHook, "__call__", inside_the_product):
            found["  inside each product"] = gains(llm, num_pairs)
        [modules] = llm.apply_model(lambda model: list(model.modules()))
        [head] = (each for each in modules if isinstance(each, LogitsProcessor))
        head.head_dtype = torch.bfloat16
        found["  with 16-bit logits"] = gains(llm, num_pairs)
        with patch.object(hooks._LinearHook, "__call__", to_nearest):
            found["  and to nearest"] = gains(llm, num_pairs)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--pairs", type=int, default=96)
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    print("Against float32: correlation, slope and rms error")
    print(f"{'sigma':<24}" + "".join(f"{sigma:>21g}" for sigma in SIGMAS), flush=True)
    found: dict[str, np.ndarray] = {}
    for dtype in ("float32", "bfloat16"):
        with ProcessPoolExecutor(1) as process:  # An engine for each.
            rows = process.submit(measure, args.model, dtype, args.pairs).result()
        found |= rows
        for title, row in rows.items():
            exact = found["float32"][:, : row.shape[1]]
            cells = (
                f"{np.corrcoef(ours, true)[0, 1]:9.3f}"
                f"{ours @ true / (true @ true):6.2f}{np.std(ours - true):6.3f}"
                for ours, true in zip(row, exact, strict=True)
            )
            print(f"{title:<24}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
