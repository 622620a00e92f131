"""Serve the CUDA classes of DeepSeek-V4 and GLM-5.3 on a CPU.

The engine, the GPU model runner, the models, their layers, paged caches and metadata
are upstream's. A kernel that only CUDA can run is replaced with plain torch. A Triton
kernel that the interpreter can run, but slowly, has a twin in torch for long inputs.
"""
