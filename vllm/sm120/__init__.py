"""Blockwise FP8 kernels for SM120 and SM121 GPUs, built from `csrc/sm120`.

Start with `selection`, which offers them to vLLM once the card has passed `selfcheck`.
`linear` and `experts` adapt them to vLLM's layers, `ops` wraps the compiled GEMMs, and
`twins` defines every result in plain torch.
"""
