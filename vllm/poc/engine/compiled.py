"""A compiled form of the decoder for PoC steps, apart from chat's.

Upstream traces chat's graph once and drops torch.compile's guards, so that graph would
ignore PoC's hooks and input embeddings. PoC therefore compiles the same module again,
under a tag of its own.
"""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from vllm.compilation.backends import set_model_tag
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.forward_context import get_forward_context

_CONTEXT_KEY = "poc_compiled"


def use_in_this_step() -> None:
    get_forward_context().additional_kwargs[_CONTEXT_KEY] = True


def _twin(decoder: Any) -> nn.Module:
    class PocDecoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.decoder = decoder

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return self.decoder.forward(*args, **kwargs)

        def aot_compile(self, *args: Any, **kwargs: Any) -> Any:
            # This makes the form that is cached on disk. Torch needs the true signature
            # of `forward` for it, so the borrowed one is removed.
            del vars(PocDecoder.forward)["__signature__"]
            wrapper: Any = TorchCompileWithNoGuardsWrapper
            return wrapper.aot_compile(self, *args, **kwargs)

    # Upstream finds the dynamic dimensions by the arguments' names, so the wrapper
    # borrows the decoder's signature.
    vars(PocDecoder.forward)["__signature__"] = inspect.signature(type(decoder).forward)
    decorate = support_torch_compile(
        dynamic_arg_dims=decoder._dynamic_arg_dims,
        use_aot_compile=decoder._allow_aot_compile,
    )
    with set_model_tag("poc"):
        return decorate(PocDecoder)()


def compile_for_poc(model: nn.Module, layers: Collection[nn.Module]) -> bool:
    """Give the decoder a compiled `poc_forward`. False if chat's is not compiled."""
    for decoder in model.modules():
        compiles = not vars(decoder).get("do_not_compile", True)
        if compiles and set(layers) <= set(decoder.modules()):
            break
    else:
        return False
    twin = _twin(decoder)

    def poc_forward(*args: Any, **kwargs: Any) -> Any:
        context = get_forward_context()
        if _CONTEXT_KEY not in context.additional_kwargs:
            return decoder.forward(*args, **kwargs)
        # The worker set `skip_compiled` to avoid chat's graph, but ours should run.
        context.skip_compiled = False
        try:
            return twin(*args, **kwargs)
        finally:
            context.skip_compiled = True

    vars(decoder)["poc_forward"] = poc_forward
    return True
