"""A CPU worker compiles during start-up, or not at all.

Upstream marks small helpers, such as the sampler's, with `torch.compile`. Each would
call the C++ compiler at its first use and for each new kind of shape, while every
request waits. Uncompiled, they compute the same.
"""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.config import CompilationConfig


def begin_start_up(config: "CompilationConfig") -> None:
    # Mode 0 is no compilation, which --enforce-eager selects.
    torch.compiler.set_stance("default" if config.mode else "force_eager")


def end_start_up(config: "CompilationConfig") -> None:
    """Keep what is compiled by now, and run the rest as it is written."""
    if config.mode:
        torch.compiler.set_stance("eager_on_recompile")
