import pytest
import torch

from vllm.platforms.cpu_linear import widened_linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1,), (0,), (9,), (1, 5)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_is_the_exact_product_rounded_once(dtype, shape, has_bias):
    # Small integers sum exactly in float32, in any order, but not in 16 bits.
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randint(-9, 30, size, generator=generator).to(dtype)
        for size in [(*shape, 256), (8200, 256), (8200,)]
    )
    exact = x.double() @ weight.double().T + has_bias * bias.double()
    assert torch.equal(
        widened_linear(x, weight, bias if has_bias else None), exact.to(dtype)
    )
