import re
from pathlib import Path

import pytest
import torch

import vllm
from vllm.config.model import _resolve_auto_dtype
from vllm.platforms import current_platform

pytestmark = pytest.mark.skipif(
    not current_platform.is_cpu(), reason="the CPU flavour only"
)


def test_a_processor_with_amx_still_gets_what_was_built(monkeypatch):
    from vllm.model_executor.layers.utils import check_cpu_sgl_kernel
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    for probe in ("avx512", "avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{probe}_supported", lambda: True)
    assert _get_attn_isa(torch.bfloat16, 128, 64) == "vec"
    assert not check_cpu_sgl_kernel(64, 64, torch.bfloat16)
    assert (
        _resolve_auto_dtype("llama", torch.bfloat16, is_pooling_model=False)
        == torch.float32
    )


def test_no_other_code_asks_the_processor():
    probe = re.compile(rb"torch\.cpu\._is_(avx512|amx_tile)")
    files = Path(vllm.__file__).parent.rglob("*.py")
    askers = {path.name for path in files if probe.search(path.read_bytes())}
    # The second serves zentorch, which brings its own kernels.
    assert askers == {"cpu_build.py", "zentorch_sdpa.py"}
