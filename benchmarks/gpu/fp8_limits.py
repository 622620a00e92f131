"""The figures behind the FP8 cases' limits: `python -m benchmarks.gpu.fp8_limits`.

No CPU server rounds activations to FP8 as a GPU does. So the oracle is made to round
them, and is measured against the exact oracle as a server would be.
"""

from collections.abc import Callable
from typing import Any

import torch

from tests.gpu.models import FP8, FP8_BLOCK, MODELS, SCALES, Tensors, oracle_of
from tests.gpu.subject import Answer
from tests.perturb import checkpoints
from tests.support.checks import long_prompt
from tests.support.client import CHALLENGE
from tests.support.oracle import Oracle, worst_distance

_FP8_MAX = 448


class _Rounding(torch.overrides.TorchFunctionMode):
    """Products take FP8, scaled for each group of inputs, and give bfloat16."""

    def __init__(self, oracle: Oracle) -> None:
        super().__init__()
        self._head = oracle.model.lm_head.weight

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A gate is narrower than a block, and stays in float32.
        if function is not torch.nn.functional.linear or len(args[1]) < FP8_BLOCK:
            return function(*args, **kwargs or {})
        x, weight = args[0].bfloat16().float(), args[1]
        if weight is not self._head:
            groups = x.unflatten(-1, (-1, FP8_BLOCK))
            scales = groups.abs().amax(-1, keepdim=True) / _FP8_MAX
            x = ((groups / scales).to(checkpoints.FP8).float() * scales).flatten(-2)
        return function(x, weight).bfloat16().float()


def _errors(exact: Oracle, served: Oracle) -> tuple[float, float, float]:
    """The worst of several times as many results as one check sees."""
    nonces, prompt, tokens = range(128), [5], long_prompt(500)
    decode = CHALLENGE | {"max_tokens": 24}
    with _Rounding(served):
        artifacts = served.artifacts(nonces, **CHALLENGE)
        chains = [served.chain(nonce, **decode)[0] for nonce in range(16)]
        rows = Answer(prompt, tokens, []).expected(served)
    answer = Answer(prompt, tokens, rows[range(len(tokens)), tokens].tolist())
    margins = (exact.chain(n, **decode, claimed=c)[1] for n, c in enumerate(chains))
    distance = worst_distance(artifacts, exact.artifacts(nonces, **CHALLENGE))
    return distance, max(map(max, margins)), answer.error(exact)


def main() -> None:
    path = MODELS["fp8"].save()
    tensors = checkpoints.read(path)
    scales = [name for name in tensors if name.endswith(SCALES)]
    changes: dict[str, Tensors] = {
        "rounding alone": {},
        "blocks' scales swapped": {name: tensors[name].flip(1) for name in scales},
    }
    exact = oracle_of(path, tensors)
    rows = {
        title: _errors(exact, oracle_of(path, tensors | change))
        for title, change in changes.items()
    }
    print(f"{'':<24}{'distance':>10}{'margin':>10}{'logprob':>10}")
    for title, row in (rows | {"limit": FP8}).items():
        print(f"{title:<24}" + "".join(f"{value:>10.2g}" for value in row))


if __name__ == "__main__":
    main()
