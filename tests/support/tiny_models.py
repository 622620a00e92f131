"""Tiny random checkpoints of each kind of architecture."""

import shutil

import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 256
EMBEDDINGS = "model.embed_tokens.weight"
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,  # The least that the decode scheme takes.
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large enough that the layers matter and greedy output varies.
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_MOE = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}


def _llava():
    # The tower is as deep as the decoder, so that its depth alone cannot find it.
    vision = hf.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=28,
        patch_size=14,
    )
    text = hf.Qwen3Config(**_COMMON, head_dim=32, architectures=["Qwen3ForCausalLM"])
    return hf.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_id=255,
        vision_feature_layer=-1,
    )


def _deepseek_v4():
    """A layer of each kind, with the real windows, ratios and `index_topk`."""
    shape = {"num_hidden_layers": 5, "num_key_value_heads": 1}
    return hf.DeepseekV4Config(
        **{k: v for k, v in _COMMON.items() if k != "intermediate_size"} | shape,
        **_MOE,
        n_routed_experts=8,
        topk_method="noaux_tc",
        num_hash_layers=3,
        compress_ratios=[0, 0, 4, 128, 4],
        q_lora_rank=128,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=4,
    )


def _glm5():
    """Three dense KDA layers, then sparse MLA and KDA with experts."""
    text = hf.Glm5NextTextConfig(
        **_COMMON | {"num_hidden_layers": 5, "num_key_value_heads": 4},
        **_MOE,
        n_routed_experts=8,
        q_lora_rank=128,
        linear_num_heads=1,
        index_n_heads=4,
        index_kpool=4,
        # The real checkpoint has these, and only vLLM reads them.
        mhc=True,
        mla_use_nope=True,
        indexer_rope_interleave=True,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"intermediate_size": 64, "projection_intermediate_size": 64}
    return hf.Glm5NextConfig(text_config=text, vision_config=vision)


CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_COMMON),
    "qwen3": lambda: hf.Qwen3Config(**_COMMON, head_dim=32),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(
        **_COMMON, **_MOE, head_dim=32, num_experts=4
    ),
    "minimax_m2": lambda: hf.MiniMaxM2Config(
        **_COMMON,
        head_dim=32,
        rotary_dim=32,
        num_local_experts=4,
        num_experts_per_tok=2,
        scoring_func="sigmoid",
        use_routing_bias=True,
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(
        **_COMMON | {"num_key_value_heads": 4, "initializer_range": 0.15},
        **_MOE,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=2,
        q_lora_rank=64,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(
        **_COMMON | {"tie_word_embeddings": True},
        head_dim=32,
        sliding_window=32,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "granite_hybrid": lambda: hf.GraniteMoeHybridConfig(
        **_COMMON,
        layer_types=["mamba", "attention"] * 2,
        num_local_experts=0,
        shared_intermediate_size=128,
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=32,
        position_embedding_type="nope",
    ),
    "llava": _llava,
    "deepseek_v4": _deepseek_v4,
    "glm5": _glm5,
}


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, [])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token=alphabet[2],
        chat_template="{% for m in messages %}{{ m['content'] }}{% endfor %}",
    )


def _vary_constants(model):
    """Transformers starts these at one value, which would hide how they are used."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif name.endswith(("base", "scale", "sinks", "position_bias")):
            tensor += 0.3 * torch.randn_like(tensor)
        elif name.endswith("e_score_correction_bias"):
            tensor += 0.1 * torch.randn_like(tensor)


def _name_as_deepseek_does(file):
    """Transformers reads the real checkpoint's names, but writes a few of its own."""
    ours = {
        "model.": "",
        "embed_tokens": "embed",
        "hc_head.hc_": "hc_head_",
        "attn.norm": "attn.kv_norm",
    }
    tensors = load_file(file)
    for old, new in ours.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"})


def save(family, path, **changes):
    if not path.exists():
        config = CONFIGS[family]()
        config.update(changes)
        auto = (
            hf.AutoModelForImageTextToText
            if hasattr(config, "vision_config")
            else hf.AutoModelForCausalLM
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32)
            # With equal gains a norm commutes with a reflection, and hides its place.
            for name, weight in model.named_parameters():
                if "norm" in name:
                    weight.data += 0.3 * torch.randn_like(weight)
            if family in ("deepseek_v4", "glm5"):
                _vary_constants(model)
        model.save_pretrained(path)
        if family == "deepseek_v4":
            _name_as_deepseek_does(path / "model.safetensors")
        tokenizer().save_pretrained(path)
    return str(path)


def with_nan(source, path, name, rows=...):
    """A copy of a checkpoint in which those rows of one tensor are NaN."""
    shutil.copytree(source, path)
    tensors = load_file(path / "model.safetensors")
    tensors[name][rows] = torch.nan
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return str(path)
