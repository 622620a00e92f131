"""The kernels against their baseline and limit: `python -m benchmarks.kernels`."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import baseline
from benchmarks.timing import interleave, ratios, report
from vllm.poc.kernels import Kernels
from vllm.poc.spans import Span

ROUNDS = 15


class KernelBenchmark:
    def __init__(self, device: torch.device, shrink: int = 1) -> None:
        """`shrink` divides the production sizes, to try the script itself."""
        self.device = device
        self.width = 4096 // shrink
        self.shrink = shrink
        self.kernels = Kernels.for_device(device)

    def _compare(
        self, target: str, cases: dict[str, Callable[[], object]]
    ) -> dict[str, list[float]]:
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        seconds = interleave(cases, max(1, ROUNDS // self.shrink), wait)
        for name, values in seconds.items():
            report(name, [1e3 * value for value in values], "ms")
        report("speed-up", ratios(seconds["baseline"], seconds["ours"]), "x", target)
        return seconds

    def inputs(self, dtype: torch.dtype) -> None:
        size = 1024 // self.shrink * self.width
        print(f"Inputs, {size // self.width} x {self.width}, {dtype}")

        def ours() -> None:
            out = torch.empty(size, dtype=dtype, device=self.device)
            self.kernels.fill_normal(out, [Span(7, size, 0, size, 0)])

        def theirs() -> None:
            baseline.inputs([7], size, self.device).to(dtype)

        self._compare("20", {"baseline": theirs, "ours": ours})

    def reflection(self, dtype: torch.dtype) -> None:
        shape = 8192 // self.shrink, self.width
        print(f"Reflection of hidden and residual, {shape[0]} x {shape[1]}, {dtype}")
        pair = [torch.randn(shape, device=self.device).to(dtype) for _ in range(2)]
        outs = [torch.zeros_like(x) for x in pair]
        v = baseline.unit(7, self.width, self.device).to(dtype)

        def each(action: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
            for x, out in zip(pair, outs, strict=True):
                action(x, out)

        seconds = self._compare(
            "3",
            {
                "baseline": partial(each, lambda x, _: baseline.reflect(x, v)),
                "ours": partial(each, lambda x, _: self.kernels.reflect(x, v)),
                # Without allocation, whose page faults would flatter the ratio.
                "ours, preallocated": partial(
                    each, lambda x, o: self.kernels.reflect(x, v, o)
                ),
                "copy, preallocated": partial(each, lambda x, o: o.copy_(x)),
            },
        )
        copy = seconds["copy, preallocated"]
        report("copy rate", [4 * pair[0].nbytes / s / 1e9 for s in copy], "GB/s")
        report(
            "share of the copy rate",
            ratios(copy, seconds["ours, preallocated"]),
            "x",
            "0.8",
        )

    def head(self) -> None:
        count = 256 // self.shrink
        print(f"Pick and rotation, {count} nonces of {self.width}")
        hidden = torch.randn(count, self.width, device=self.device)
        seeds = torch.randint(2**32, (count, 12)).tolist()

        def ours() -> None:
            table = torch.tensor(seeds, device=self.device)
            self.kernels.project(hidden, table)

        def theirs() -> None:
            for state, row in zip(hidden, seeds, strict=True):
                baseline.project(state, row[0], row[1:])

        self._compare("10", {"baseline": theirs, "ours": ours})

    @torch.inference_mode()
    def run(self) -> None:
        torch.manual_seed(0)
        print(f"{self.kernels.name} kernels, {torch.get_num_threads()} host threads")
        for dtype in (torch.float32, torch.bfloat16):
            self.inputs(dtype)
            self.reflection(dtype)
        self.head()


if __name__ == "__main__":
    KernelBenchmark(torch.device("cuda" if torch.cuda.is_available() else "cpu")).run()
