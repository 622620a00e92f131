"""Shallow configurations that may suit an architecture, the likeliest first.

The survey asks about a class's structure, so a setting's value matters little.
"""

import re
import sys
from contextlib import suppress
from functools import cache

import transformers as hf
from transformers.models.auto import configuration_auto, modeling_auto

from vllm.transformers_utils.config import _CONFIG_REGISTRY

_DEPTH = 6
# Where the configuration class comes only with the checkpoint: text model, or wrapper.
STAND_INS = {False: ["llama", "deepseek_v3"], True: ["llava", "qwen3"]}
# What real checkpoints set in place of a default.
_SETTINGS = {
    "qwen4_exp_text": {
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "eos_token_id": 2,
    },
    "nemotron_h": {"hybrid_override_pattern": "M-*-M-"},
    "lfm2": {"block_dim": 2560},
    "gemma3n_text": {"num_kv_shared_layers": 0},
}
# For a setting that has no default, by the first pattern that matches its name.
_GUESSES = {
    "scor(e|ing)_func": "sigmoid",
    "topk_method": "noaux_tc",
    "layer_types": ["full_attention"] * _DEPTH,
    "_pattern$|_freq$": [0] * 128,
    "_indexes$|_ids$|^vit_layers|bskcn_[1-4]": [],
    "^mhc$|nope$|rope2d|no_kda_lora": True,
    "^use_|^is_|^mla_scale|bias$|_rope$|interleave$|^norm_topk|_norm$": False,
    "dropout|_rate$|_prob$": 0.0,
    "eps": 1e-6,
    "norm_type": "layer_norm",
    "theta": 10000.0,
    "_act$|activation": "gelu",
    "_config$": hf.CLIPVisionConfig(hidden_act="gelu", num_hidden_layers=_DEPTH),
    "(patch|merge|group)_size|per_tok|factor$": 2,
    "_size$|_dim$|^dim_|_scalar$|_length$|_rank$": 128,
    "^num_|^n_|depth|heads": 4,
    "": 1,
}


def guess(name):
    return next(value for key, value in _GUESSES.items() if re.search(key, name))


@cache
def _model_types():
    """By the name of a model class of Transformers."""
    return {
        name: model_type
        for table, names in reversed(vars(modeling_auto).items())
        if table.endswith("_MAPPING_NAMES")
        for model_type, name in names.items()
    }


def _named_alike(name):
    """Classes such as FooConfig for FooForCausalLM, the longest name first."""
    tables = [
        (_CONFIG_REGISTRY, dict.items(_CONFIG_REGISTRY)),
        (hf.CONFIG_MAPPING, configuration_auto.CONFIG_MAPPING_NAMES.items()),
    ]
    found = []
    for table, names in tables:
        for model_type, cls_name in names:
            stem = re.sub("(text)?config$", "", str(cls_name).lower())
            if name.lower().startswith(stem):
                found.append((len(stem), table[model_type]))
    return [cls for _, cls in sorted(found, key=lambda each: -each[0])]


def _classes(architecture, model_cls, wrapper):
    for name in (architecture, model_cls.__name__):
        if model_type := _model_types().get(name):
            yield hf.CONFIG_MAPPING[model_type]
        yield from _named_alike(name)[:2]
    for cls in vars(sys.modules[model_cls.__module__]).values():
        own = isinstance(cls, type) and cls.__module__ == model_cls.__module__
        if own and issubclass(cls, hf.PreTrainedConfig):
            _CONFIG_REGISTRY.setdefault(cls.model_type, cls)
            yield cls
    yield from (hf.CONFIG_MAPPING[model_type] for model_type in STAND_INS[wrapper])


def _shallow(cls):
    if inner := cls.sub_configs.get("text_config"):
        model_type = getattr(inner, "model_type", "")
        text = {"num_hidden_layers": _DEPTH} | _SETTINGS.get(model_type, {})
        towers = {name: {} for name in cls.sub_configs if getattr(cls, name, 1) is None}
        with suppress(Exception):  # Some leave out a tower unless it is asked for.
            return cls(**towers | {"text_config": dict(text)})
        return cls(text_config=text)
    return cls(num_hidden_layers=_DEPTH, **_SETTINGS.get(cls.model_type, {}))


def candidates(architecture, model_cls, wrapper):
    for cls in dict.fromkeys(_classes(architecture, model_cls, wrapper)):
        for make in (lambda cls=cls: _shallow(cls), cls):
            config = None
            with suppress(Exception):  # Not every class has usable defaults.
                config = make()
            if config is not None:
                config.architectures = [architecture]
                text = config.get_text_config()
                if getattr(text, "num_key_value_heads", 1) is None:
                    text.num_key_value_heads = text.num_attention_heads
                yield config
