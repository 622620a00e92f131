import pytest
import torch

from tests.sm120.stand_ins import TwinLibrary
from vllm.sm120 import ops
from vllm.sm120.checks import Samples


@pytest.fixture
def twin_library():
    ops.implement((library := TwinLibrary()).launch, "cpu")
    return library


@pytest.fixture
def samples(twin_library):
    return Samples(torch.device("cpu"))
