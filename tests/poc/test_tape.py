"""The recorder catches what a CUDA graph would get wrong or refuse."""

import pytest
import torch
from torch import nn

from tests.support import oracle
from tests.support.tape import CaptureError, Tape, capturing
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.poc.engine.reflections import Reflections
from vllm.poc.kernels import Kernels

CPU = torch.device("cpu")


class Unfixed(Reflections):
    """Makes new tensors for each block, which a graph cannot follow."""

    def load(self, block_hash):
        return self.vectors(block_hash)


@pytest.mark.parametrize(("kind", "block"), [(Reflections, "new"), (Unfixed, "old")])
def test_a_replay_sees_a_new_block_only_at_a_fixed_address(kind, block):
    layer, x = nn.Identity(), torch.zeros(2, 16)
    reflections = kind({0: layer}, 16, CPU, torch.float32)
    vectors = reflections.load("old")
    with (
        override_forward_context(ForwardContext({}, {}, {})),
        reflections.applied(vectors, Kernels.for_device(CPU), None, False),
        capturing(Tape()) as tape,
    ):
        y = layer(x)
    x.copy_(torch.arange(32).view(2, 16))
    reflections.load("new")
    tape.replay()
    torch.testing.assert_close(y, oracle.reflect(x, f"{block}_layer_0_householder"))


@pytest.mark.parametrize(
    "action", [torch.Tensor.item, torch.nonzero, lambda x: x + torch.tensor([1.0])]
)
def test_what_capture_forbids_fails(action):
    x = torch.ones(1)
    with pytest.raises(CaptureError), capturing(Tape()):
        action(x)


@torch.inference_mode()
def test_an_operator_that_may_be_a_view_is_replayed_where_it_copies():
    x = torch.zeros(2, 2)
    with capturing(Tape()) as tape:
        y = x.T.reshape(-1).to(torch.int32)
    x[0, 1] = 5
    tape.replay()
    assert y.tolist() == [0, 0, 5, 0]
    with pytest.raises(CaptureError), capturing(Tape()):
        y[0].item()
