"""What a server's model really computes in a PoC step."""

from contextlib import ExitStack
from unittest.mock import patch

FLAG = "--worker-extension-cls=tests.support.work.Watcher"


class Watcher:
    def watch_work(self):
        from vllm.forward_context import get_forward_context
        from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
        from vllm.poc.kernels import Kernels

        self._watching = ExitStack()
        work = self._work = {"mlp": [], "products": 0, "fused": 0}

        def counts():
            poc = self.model_runner.poc
            return poc.active and not poc._way.is_probe

        def count(owner, name, key):
            def counted(*args, real=getattr(owner, name), **kwargs):  # noqa: B008
                work[key] += counts()
                return real(*args, **kwargs)

            self._watching.enter_context(patch.object(owner, name, counted))

        def note(module, args, kwargs):
            rows = (args[0] if args else kwargs["hidden_states"]).shape[-2]
            padding = get_forward_context().is_padding
            skipped = 0 if padding is None else int(padding[:rows].sum())
            if counts():
                work["mlp"].append([rows, rows - skipped])

        count(GateLinear, "forward", "products")
        count(Kernels, "reflect_add", "fused")
        count(Kernels, "reflect_mix", "fused")
        if mlp := self.model_runner.poc._savings._last_mlp:
            inner = mlp.experts if hasattr(mlp, "experts") else mlp.down_proj
            hook = inner.register_forward_pre_hook(note, with_kwargs=True)
            self._watching.enter_context(hook)

    def work(self):
        """`mlp` has each step's rows in the last MLP, and those that are no padding."""
        self._watching.close()
        return self._work


def work_of(server, **challenge):
    """The last rank's, for one nonce whose prompt has 35 tokens."""
    # Of data-parallel ranks only the first answers, and another may get the nonce.
    server.rpc("watch_work")
    server.generate([0], seq_len=35, **challenge)
    return server.ok("/collective_rpc", {"method": "work"})["results"][-1]


def assert_saves_work(server, products=0, fused=0, reflects_in_prefill=True, hashed=0):
    """`products` gates run in a step, of which `hashed` route by token id."""
    prefill = {"products": products, "fused": fused * reflects_in_prefill}
    assert work_of(server) == {"mlp": [[1, 1]], **prefill}
    decoding = work_of(server, decode=True, max_tokens=1)
    assert (decoding["mlp"], decoding["products"]) == ([[1, 1]] * 2, 2 * hashed)
    assert decoding["fused"] in (fused, 2 * fused)  # One token's streams are not fused.
