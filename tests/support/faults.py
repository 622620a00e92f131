"""Faults of a card or of our own code, which a test turns on in a running worker."""

from contextlib import ExitStack
from unittest.mock import patch

import torch

from tests.support import attention
from tests.support.taped_worker import TapedWorker
from tests.support.workers import QuickWorker
from vllm.distributed import get_world_group
from vllm.poc import projection
from vllm.poc.engine.rows import Rows
from vllm.poc.engine.step import Inputs
from vllm.poc.kernels import cpp


def stale_block_hash(poc):
    """A new block's vectors never reach the tensors that the graphs read."""
    poc._reflections.load(None)  # As when they were captured.
    return patch.object(poc._reflections, "load", poc._reflections.vectors)


def skipped_reflection(poc):
    """In this rank's last layer, on the fast path, with or without a graph."""
    load = poc._reflections.load

    def without_the_last(block_hash):
        vectors = load(block_hash)
        for table in vectors.values():
            table[-1] = 0
        return vectors

    return patch.object(poc._reflections, "load", without_the_last)


def wrong_at_large_sizes(poc):
    """As from an index that overflows: only a full step's last row is missed."""
    reflect, limit = cpp.reflect, poc._config.step_tokens - 1

    def missing_a_row(out, x, v):
        reflect(out, x, v)
        out[limit:] = x[limit:]

    return patch.object(cpp, "reflect", missing_a_row)


def wrong_pick_order(poc):
    """The right dimensions, in ascending order and not in that of their hashes."""
    project, pick = cpp.project, projection.pick

    def in_another_order(*given):
        with patch.object(projection, "pick", lambda *args: pick(*args).sort().values):
            project(*given)

    return patch.object(cpp, "project", in_another_order)


def wrong_last_rows(poc):
    """The last MLP takes the rows before those that are read."""

    def gather(rows, x):
        return x[rows.indices - 1]

    return patch.object(Rows, "gather", gather)


def stale_route_seeds(poc):
    """A step's routing hashes never reach the tensor that the graphs read."""

    class Stale(Inputs):
        def first(self, num_tokens):
            inputs = super().first(num_tokens)
            return inputs._replace(routes=inputs.routes.clone())

    graphs = poc._current_graphs()
    graphs.inputs.routes.zero_()
    return patch.object(graphs, "inputs", Stale(*graphs.inputs))


class FaultyWorker(TapedWorker, QuickWorker):
    def load_model(self, **options):
        attention.install()
        self._faults = ExitStack()
        super().load_model(**options)

    @torch.inference_mode()
    def inject(self, fault, ranks):
        if str(get_world_group().rank) in ranks:
            self._faults.enter_context(globals()[fault](self.model_runner.poc))

    def repair(self):
        self._faults.close()
