"""What upstream's workers ask of perturbation, even when it is off.

`vllm.perturb` is imported only if the answer needs it.
"""

from typing import TYPE_CHECKING

from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config.load import LoadConfig
    from vllm.perturb.weights.loader import PerturbLoader


def loader_for(load_config: "LoadConfig") -> "PerturbLoader | None":
    """The loader that keeps the base weights, if this load is of a model to perturb."""
    engine = get_current_vllm_config_or_none()
    if engine and engine.perturb_config and load_config is engine.load_config:
        from vllm.perturb.weights.loader import PerturbLoader

        return PerturbLoader(load_config)
    return None


def cpu_experts() -> type | None:
    """The class that computes a CPU's experts, if members need one of their own."""
    if current_platform.is_cpu() and get_current_vllm_config().has_members:
        from vllm.perturb.members.cpu_experts import UnfusedExperts

        return UnfusedExperts
    return None
