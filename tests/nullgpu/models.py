"""The network's three models, with few layers, and the flags that hosts give them.

Weights on the null GPU cost nothing, so the layers keep their real widths, and with
them the kernels that vLLM picks for the real model.
"""

import json
from dataclasses import dataclass

import tokenizers
import transformers as hf

from tools.common import cache_dir, fingerprint, once

_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# The null GPU always samples token 0, which must not end an answer.
_COMMON = {"dtype": "bfloat16", "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 1}
_EVERY_LAUNCH = (
    "--kv-cache-dtype=fp8 --enable-auto-tool-choice --trust-remote-code "
    "--scheduling-policy=priority"
)


@dataclass(frozen=True)
class Model:
    name: str
    config: dict
    own_flags: str
    parser_tokens: tuple[str, ...] = ()

    @property
    def flags(self):
        return f"{_EVERY_LAUNCH} {self.own_flags}".split()

    def save(self):
        """A folder without weights. vLLM's compile cache depends on its path."""
        config = json.dumps(_COMMON | self.config, indent=2)

        def make(scratch):
            self._tokenizer().save_pretrained(scratch / "model")
            (scratch / "model/config.json").write_text(config)

        key = fingerprint([], config, *self.parser_tokens)
        return once(cache_dir() / "nullgpu/models" / key / "model", make)

    def _tokenizer(self):
        """A token for each byte, and the ones that the model's parsers look for."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        bytewise = tokenizers.ByteLevelBPETokenizer(
            {char: index for index, char in enumerate(alphabet)}, []
        )
        bytewise.add_tokens(["<think>", "</think>", *self.parser_tokens])
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(bytewise.to_str()),
            eos_token=alphabet[_COMMON["eos_token_id"]],
            chat_template="{% for m in messages %}{{ m['content'] }}{% endfor %}",
        )


MINIMAX = Model(
    "MiniMaxAI/MiniMax-M2.7",
    {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "num_hidden_layers": 2,
        "hidden_size": 3072,
        "vocab_size": 200064,
        "max_position_embeddings": 196608,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "intermediate_size": 1536,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "quantization_config": _FP8,
    },
    "--max-model-len=180000 --tool-call-parser=minimax_m2 "
    "--reasoning-parser=minimax_m2_append_think --attention-backend=FLASHINFER",
    ("<minimax:tool_call>", "</minimax:tool_call>"),
)

# Transformers' defaults for the next two are the real models' sizes.
DEEPSEEK = Model(
    "deepseek-ai/DeepSeek-V4-Flash-0731",
    {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        # One layer of each kind of attention. The first routes by token id.
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 64,
        "topk_method": "noaux_tc",
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 65536,
        },
        "expert_dtype": "fp4",
        "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
    },
    "--max-model-len=400000 --tokenizer-mode=deepseek_v4 "
    "--tool-call-parser=deepseek_v4 --reasoning-parser=deepseek_v4",
)

# Linear attention has projections too narrow for FP8's blocks.
_GLM_BFLOAT16 = [
    f"self_attn.{name}_proj"
    for name in ("q", "k", "v", "b", "f_a", "f_b", "g_a", "g_b", "o")
]
GLM = Model(
    "zai-org/GLM-5.3-Flash",
    {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "text_config": _COMMON
        | {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "index_kpool": 4,
            "mhc": True,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
        },
        "vision_config": {"depth": 1, "out_hidden_size": 4096},
        "quantization_config": _FP8 | {"modules_to_not_convert": _GLM_BFLOAT16},
    },
    "--block-size=2304 --no-enable-flashinfer-autotune --tool-call-parser=glm47 "
    "--reasoning-parser=glm45 --language-model-only",
    ("<tool_call>", "</tool_call>"),
)

MODELS = {"minimax": MINIMAX, "deepseek": DEEPSEEK, "glm": GLM}

_GLM_LAYERS = {
    "num_hidden_layers": 45,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 11
    + ["linear_attention"],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
}
REAL_DEPTHS: dict[str, dict] = {
    "minimax": {"num_hidden_layers": 62},
    "deepseek": {
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0] + [4, 128] * 20 + [4],
    },
    "glm": {"text_config": GLM.config["text_config"] | _GLM_LAYERS},
}
