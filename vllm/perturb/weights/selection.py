"""Which checkpoint tensors get noise."""

import re
from fnmatch import fnmatchcase

from vllm.config.perturb import PerturbConfig

_SCALE = re.compile(
    r"weight_scale|scale_inv|input_scale|act_scale|output_scale|global_scale"
    r"|(proj_scales?|\.scales?|\.(q|k|v|kv|prob)_scale|_zero_point)$"
)
_VISUAL = re.compile(r"(^|\.)(visual|vision\w*|vit|vpm|image_encoder)\.")
# Linear layers that route, convolve or pick keys, or that attention folds into other
# products. Models read these weights directly, where a member's noise cannot follow.
_NOT_LOW_RANK = re.compile(
    r"(^|\.)(gate|router|shared_expert_gate|\w*conv1d|kv_b_proj|wo_a|compressor"
    r"|indexer)\."
)


def may_be_low_rank(name: str) -> bool:
    """Asked of the matrices of the language model's linear layers and experts."""
    return not (_NOT_LOW_RANK.search(name) or _VISUAL.search(name) or is_scale(name))


def is_scale(name: str) -> bool:
    return _SCALE.search(name) is not None


def is_selected(config: PerturbConfig, name: str, in_encoder: bool = False) -> bool:
    if is_scale(name) and not config.scales:
        return False
    if (in_encoder or _VISUAL.search(name)) and not config.visual:
        return False
    if config.include and not any(fnmatchcase(name, p) for p in config.include):
        return False
    return not any(fnmatchcase(name, pattern) for pattern in config.exclude)
