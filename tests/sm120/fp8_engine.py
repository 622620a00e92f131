"""Run by test_engine.py: a real engine loads an FP8 checkpoint into our kernels."""

import json
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.sm120 import stand_ins
from vllm import LLM, SamplingParams
from vllm.sm120 import ops, selection

PROMPT = list(range(3, 83))


def save_checkpoint(folder):
    """Returns the model that the checkpoint's rounded weights make."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=256,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=4,
        num_experts_per_tok=3,
        initializer_range=0.06,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    file = folder / "model.safetensors"
    rounded = {name: t.clone() for name, t in load_file(file).items()}
    quantized = dict(rounded)
    for name in [name for name in rounded if name.endswith("_proj.weight")]:
        weight = rounded[name]
        scales = (torch.rand([size // 128 for size in weight.shape]) + 0.5) / 100
        values = (weight * 100).to(ops.FP8)
        quantized |= {name: values, f"{name}_scale_inv": scales}
        rounded[name] = stand_ins.dequantize(values, scales).float()
    save_file(rounded, file)
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder)
    save_file(quantized, file)
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{i}.mlp.gate" for i in (0, 1)],
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return model


def main(folder):
    logits = save_checkpoint(folder)(torch.tensor([PROMPT])).logits[0, :-1].detach()
    expected = logits.log_softmax(-1)[range(len(logits)), PROMPT[1:]]

    patch, library = pytest.MonkeyPatch(), stand_ins.TwinLibrary()
    patch.setattr(selection, "_load", Mock(return_value=""))
    stand_ins.replace_triton(patch)
    stand_ins.replace_quantizers(patch)
    ops.implement(library.launch, "cpu")
    llm = LLM(
        str(folder),
        enable_sm120_fp8=True,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=2,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=16 << 20,
        distributed_executor_backend="uni",
    )
    library.launches.clear()
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": PROMPT}, sampling)
    pairs = zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
    found = torch.tensor([logprobs[token].logprob for logprobs, token in pairs])
    result = {
        "error": float((found - expected).abs().mean() / expected.std()),
        "num_groups": [num_groups for num_groups, _, _ in library.launches],
    }
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    main(Path(sys.argv[1]))
