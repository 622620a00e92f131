"""The savings, in launches that the CPU flavour is too small or too sound to show."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.models import utils
from vllm.poc.engine import last_mlp
from vllm.poc.engine.decoders import recognise
from vllm.poc.engine.kernel_check import KernelCheck, Sizes
from vllm.poc.engine.rows import Rows
from vllm.poc.engine.slots import Slots
from vllm.poc.kernels import Kernels, twins


class Experts(nn.Module):
    """As a kernel may, it leaves rubbish in the rows that are padding."""

    def forward(self, x):
        return torch.where(get_moe_padding_mask(len(x)).unsqueeze(-1), torch.nan, 2 * x)


@pytest.mark.parametrize(
    ("rank", "size", "expected"),
    [(0, 1, [0, 4, 0, 0, 10]), (0, 2, [0, 4, 0]), (1, 2, [0, 10, 0])],
)
def test_experts_that_ranks_share_keep_their_rows(monkeypatch, rank, size, expected):
    monkeypatch.setattr(utils, "get_tensor_model_parallel_world_size", lambda: size)
    monkeypatch.setattr(utils, "get_tensor_model_parallel_rank", lambda: rank)
    x = utils.sequence_parallel_chunk_impl(torch.arange(1.0, 6).unsqueeze(-1))
    padding, experts = torch.zeros(5, dtype=torch.bool), Experts()
    context = ForwardContext({}, {}, {}, dp_metadata=object(), is_padding=padding)
    rows = Rows(torch.tensor([4, 1]), 5)
    with override_forward_context(context), last_mlp.applied(experts, rows):
        assert experts(x).flatten().tolist() == expected
    assert context.is_padding is padding
    assert "forward" not in vars(experts)


def test_only_a_known_decoder_in_a_known_launch_saves_work():
    def bare(cls):
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        return module

    def is_known(owner=llama.LlamaModel, layer=None, lora=None, splits=None):
        model, layer = bare(owner), layer or bare(llama.LlamaDecoderLayer)
        model.layers = nn.ModuleList([layer])
        compilation = SimpleNamespace(splitting_ops=splits)
        config = SimpleNamespace(lora_config=lora, compilation_config=compilation)
        return recognise(model, {0: layer}, config) is not None

    offloaded = bare(llama.LlamaDecoderLayer)
    offloaded.forward = offloaded.forward
    assert is_known()
    assert not is_known(owner=type("LlamaModel", (llama.LlamaModel,), {}))
    assert not is_known(layer=bare(type("Mine", (llama.LlamaDecoderLayer,), {})))
    assert not is_known(layer=offloaded)
    assert not is_known(lora=object())
    assert not is_known(splits=["vllm::moe_forward_shared"])


def _unrounded_add(total, normed, x, residual, v, weight, eps):
    """It reflects the sum, which is the same but for the protocol's roundings."""
    twins.reflect_add(total, normed, x + residual, 0 * residual, v, weight, eps)


def _norm_without_weight(total, normed, x, residual, v, weight, eps):
    ones = None if weight is None else torch.ones_like(weight)
    twins.reflect_add(total, normed, x, residual, v, ones, eps)


def _transposed_mix(x, streams, v, post, comb):
    twins.reflect_mix(x, streams, v, post, comb.mT)


@pytest.mark.parametrize(
    ("name", "num_streams", "faulty"),
    [
        ("reflect_add", 1, _unrounded_add),
        ("reflect_add", 1, _norm_without_weight),
        ("reflect_mix", 4, _transposed_mix),
    ],
)
def test_the_self_check_finds_a_wrong_fused_kernel(name, num_streams, faulty):
    sizes = Sizes(9, 256, torch.bfloat16, num_streams, 100, [], name)
    slots = Slots(4, 3, 0, 0, lambda data: torch.from_numpy(np.array(data)))
    for changes, wrong in [({}, []), ({name: faulty}, [name])]:
        kernels = Kernels(SimpleNamespace(**vars(twins) | changes), "faulty")
        assert KernelCheck(kernels, sizes, slots).wrong_kernels() == wrong
