"""What vLLM assumes of torch 2.12 and later, for the offline machine's 2.11.

The kit's copy of vLLM imports this first. It is no part of the product.
"""

import operator
from typing import Any

import torch
import torch.fx.passes.split_module as splitting

_split_module = splitting.split_module


def split_module(*args: Any, tuple_return: bool = False, **kwargs: Any) -> Any:
    """With `tuple_return`, a piece that has one output returns it in a tuple."""
    root = _split_module(*args, **kwargs)
    for call in root.graph.find_nodes(op="call_module") if tuple_return else ():
        piece: Any = root.get_submodule(call.target)
        output = piece.graph.output_node()
        if isinstance(output.args[0], torch.fx.Node):
            output.args = ((output.args[0],),)
            piece.recompile()
            with root.graph.inserting_after(call):
                item = root.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(item, lambda user, item=item: user is not item)
    root.recompile()
    return root


vars(splitting).update(split_module=split_module)
vars(torch.accelerator).update(empty_host_cache=torch._C._host_emptyCache)
