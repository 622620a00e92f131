"""The settings that `vllm poc tune` tries, as changes to the best one so far."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from vllm.fork.commands.report import CommandError
from vllm.gonka.models import MODELS
from vllm.poc import hardware
from vllm.poc.cli import flags

_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*=")
_OUR_FLAG = re.compile(r"--(no-)?(poc-.*|enable-poc)")
_SET_BY_THE_TUNER = ("--model", "--host", "--port", "--api-key")
_PARALLELISM = [f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data")]

_CPU_STEP_TOKENS = (256, 1024, 4096)
_STEP_TOKENS = (16_384, 32_768, 65_536)
_DECODE_SEQUENCES = (256, 512, 1024, 2048)
# By the major number of the compute capability: 9 is Hopper, and 10 is Blackwell.
_MOE_BACKENDS = {
    8: ("triton", "marlin"),
    9: ("triton", "deep_gemm", "flashinfer_cutlass"),
    10: ("flashinfer_trtllm", "deep_gemm", "flashinfer_cutlass", "triton"),
    12: ("triton", "flashinfer_cutlass", "marlin"),
}
_ATTENTION_BACKENDS = ("FLASHINFER", "FLASH_ATTN")


@dataclass(frozen=True)
class Setting:
    """A way to start the server, or a change to one."""

    variables: dict[str, str]
    flags: flags.Flags

    @classmethod
    def parse(cls, words: Iterable[str]) -> Self:
        """As in a shell, variables come first."""
        words = list(words)
        assignments = list(takewhile(_VARIABLE.match, words))
        found = flags.parse(words[len(assignments) :])
        for name in found:
            if _OUR_FLAG.fullmatch(name):
                raise CommandError(
                    f"{name} would stop the network's own image from starting; give "
                    "PoC's settings as variables, such as POC_SHARE=0.5"
                )
        return cls(
            dict(text.split("=", 1) for text in assignments),
            {k: values for k, values in found.items() if k not in _SET_BY_THE_TUNER},
        )

    def __or__(self, change: "Setting") -> "Setting":
        return Setting(self.variables | change.variables, self.flags | change.flags)

    def __str__(self) -> str:
        """The same for any order, and for a parallel size of 1 as for none."""
        stated = {
            name: self.flags[name]
            for name in sorted(self.flags)
            if name not in _PARALLELISM or self.flags[name] != ["1"]
        }
        assignments = [f"{k}={v}" for k, v in sorted(self.variables.items())]
        return shlex.join([*assignments, *flags.words(stated)])

    @property
    def values(self) -> dict[str, str]:
        """By the names that a server has for its settings."""
        return {
            name.lstrip("-").replace("-", "_"): " ".join(words)
            for name, words in self.flags.items()
        }

    @property
    def has_layout(self) -> bool:
        return any(name in self.flags for name in _PARALLELISM)

    @property
    def num_gpus(self) -> int:
        """The GPUs that one replica of the server needs."""
        product = 1
        for name in _PARALLELISM:
            text = " ".join(self.flags.get(name, "1"))
            if not text.isdecimal() or not int(text):
                raise CommandError(
                    f"{name} must be a whole number from 1, not {text!r}"
                )
            product *= int(text)
        return product


@dataclass(frozen=True)
class Machine:
    name: str
    num_gpus: int
    """On a CPU, this is the number of processes that stand in for GPUs."""
    capability: int | None
    """The major number of the GPUs' compute capability; None on a CPU."""

    @classmethod
    def find(cls, num_gpus: int | None) -> Self:
        if hardware.is_cpu_flavour():
            return cls("CPU", num_gpus or 1, None)
        import torch

        if not (visible := torch.cuda.device_count()):
            raise CommandError("no GPU is visible")
        if (num_gpus or 0) > visible:
            raise CommandError(f"--gpus is {num_gpus}, but {visible} are visible")
        card = torch.cuda.get_device_properties(0)
        return cls(card.name, num_gpus or visible, card.major)


def layout(tensor: int, pipeline: int) -> Setting:
    return Setting.parse(["-tp", str(tensor), "-pp", str(pipeline)])


def _layouts(num_gpus: int, usual: int) -> Iterator[Setting]:
    """Replicas of the usual size come first, since the model is known to fit those."""
    sizes = [size for size in range(1, num_gpus + 1) if num_gpus % size == 0]
    for size in sorted(sizes, key=lambda size: max(size / usual, usual / size)):
        # The tensor-parallel size must divide the attention heads, so only powers of
        # two are tried.
        for tensor in dict.fromkeys((size & -size, 1, min(size & -size, 2))):
            yield layout(tensor, size // tensor)


def changes(
    machine: Machine, base: Setting, network: str | None, decode: bool
) -> list[Setting]:
    """The changes to try, likeliest gains first, in case the time runs out."""
    if (capability := machine.capability) is None:
        texts = [f"POC_STEP_TOKENS={tokens}" for tokens in _CPU_STEP_TOKENS]
    else:
        sparse = MODELS[network].sparse_attention if network else None
        attention = sparse.get(capability, ()) if sparse else _ATTENTION_BACKENDS
        texts = [
            # A CUDA graph that is smaller than the batch halves the rate.
            f"--max-num-seqs {count} -cc.max_cudagraph_capture_size {count}"
            for count in _DECODE_SEQUENCES
            if decode
        ]
        texts += [f"--moe-backend {name}" for name in _MOE_BACKENDS.get(capability, ())]
        texts += [f"--max-num-batched-tokens {tokens}" for tokens in _STEP_TOKENS]
        texts += [f"--attention-backend {name}" for name in attention]
    others = [Setting.parse(text.split()) for text in texts]
    return [*_layouts(machine.num_gpus, base.num_gpus), *others]
