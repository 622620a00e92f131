"""Blockwise FP8 kernels for SM120 and SM121. `selection` is where vLLM comes in."""
