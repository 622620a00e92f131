"""The self-check's comparisons. Each runs nonces in two ways, on every replica.

A replica is a data-parallel rank. Its tensor-parallel and pipeline ranks all work on
each nonce, so a fault of any rank shows in a replica's results.
"""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from vllm.poc.agreement import MARGINS, VECTORS, Finding, Outcome, Scale, weigh
from vllm.poc.artifacts import VECTOR_DTYPE
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.probes import FIRST_SAMPLE, Probe
from vllm.poc.service.workloads import DecodeWorkload, Workload
from vllm.poc.validation import distances
from vllm.v1.nonce import Path, Way

_LATER_SAMPLE = 32
# A graph is condemned only on this many turns in a row, since kernels that are not
# deterministic may repeat themselves by chance.
_GRAPH_TURNS = 5

Samples = AsyncIterator[tuple[np.ndarray, np.ndarray, bool]]
"""Gaps and floors by replica and nonce, and whether no further sample can be had."""


async def _decide(samples: Samples, scale: Scale) -> tuple[Finding, np.ndarray]:
    """Draw samples until one replica fails or all agree. Returns the gaps too."""
    taken = []
    async for *sample, is_all in samples:
        taken.append(sample)
        gaps, floors = np.concatenate(taken, -1)
        found = [weigh(*row, scale, is_all) for row in zip(gaps, floors, strict=True)]
        failed = [f for f in found if f and f.outcome is not Outcome.AGREES]
        if failed or all(found):
            break
    return next(filter(None, failed + found)), gaps


class Comparisons:
    def __init__(self, manager: NonceManager) -> None:
        self._manager = manager
        self._serials = count()

    async def _run(
        self, workload: Workload, nonces: Sequence[int], path: Path, **how: bool
    ) -> np.ndarray:
        way = Way(path, is_probe=True, **how)
        return await self._manager.probe(replace(workload, way=way), nonces)

    async def _plain_twice(
        self, workload: Workload, nonces: Sequence[int], spare: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first replica's plain results, and each one's in another batch."""
        plain = await self._run(workload, nonces, Path.PLAIN)
        other = [*spare, *reversed(nonces)]
        again = await self._run(workload, other, Path.PLAIN, is_nudged=True)
        return plain[0], again[:, ::-1][:, : len(nonces)]

    async def whole(self, probe: Probe, path: Path, threshold: float | None) -> Finding:
        """A probe on `path`, against some of its nonces on the plain path."""

        async def samples() -> Samples:
            size = FIRST_SAMPLE
            while True:
                workload = probe.workload(next(self._serials))
                nonces, size = probe.sample(size), _LATER_SAMPLE
                ours = (await self._run(workload, range(probe.count), path))[:, nonces]
                plain, again = await self._plain_twice(workload, nonces, [probe.count])
                yield probe.gaps(ours, plain), probe.gaps(again, plain), False

        return (await _decide(samples(), probe.scale(threshold)))[0]

    async def graph_is_exact(self, probe: Probe) -> bool | None:
        """Whether CUDA graphs give the bits of the code that they were captured from.

        None means that this cannot be told. Some kernels split their work by the sizes
        that they saw in the capture, and then a graph rounds in its own way. It does so
        for blank nonces too, whereas one that misreads PoC's inputs is exact for them.
        """

        async def is_exact(workload: Workload, is_blank: bool) -> bool:
            given = workload, range(probe.count), Path.FAST
            replayed = await self._run(*given, is_blank=is_blank)
            direct = await self._run(*given, is_blank=is_blank, skips_graphs=True)
            return np.array_equal(replayed, direct, equal_nan=True)

        for turn in range(_GRAPH_TURNS):
            workload = probe.workload(next(self._serials))
            if await is_exact(workload, is_blank=False):
                return None if turn else True
            if not await is_exact(workload, is_blank=True):
                return None
        return False

    async def one_pass_error(self, probe: Probe, path: Path) -> float:
        """The largest margin that one pass would give a trajectory made by stepping.

        Over the network's 257 steps that is about twice the usual error of a margin.
        """
        workload, nonces = probe.workload(next(self._serials)), range(probe.count)
        assert isinstance(workload, DecodeWorkload)
        stepped = await self._run(workload, nonces, path)
        at_once = await self._run(replace(workload, one_pass=True), nonces, path)
        return 2 * float(np.sqrt(np.square(at_once - stepped).mean((1, 2))).max())

    async def delivered(
        self,
        workload: Workload,
        results: Mapping[int, np.ndarray],
        threshold: float | None,
    ) -> tuple[Finding, np.ndarray]:
        """Validate a round's own results on the plain path, as another host would.

        Also returns each nonce's distance or, in the decode scheme, largest margin.
        """
        if is_decode := isinstance(workload, DecodeWorkload):
            claims = {n: bytes(row.astype(np.uint8)) for n, row in results.items()}
            workload = replace(workload, claims=claims)

        async def samples() -> Samples:
            for start in range(0, len(results), _LATER_SAMPLE):
                nonces = list(results)[start : start + _LATER_SAMPLE]
                plain, again = await self._plain_twice(workload, nonces, [])
                if is_decode:
                    gaps, floors = plain.max(-1), abs(again - plain).max(-1)
                else:
                    sent = np.array([results[n] for n in nonces], VECTOR_DTYPE)
                    gaps, floors = distances(sent, plain), distances(again, plain)
                is_all = start + _LATER_SAMPLE >= len(results)
                yield np.broadcast_to(gaps, floors.shape), floors, is_all

        scale = (MARGINS if is_decode else VECTORS).judged_at(threshold)
        finding, gaps = await _decide(samples(), scale)
        return finding, gaps[0]
