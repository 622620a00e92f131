"""Proof of Compute.

Imports run one way: `service` (the API server) and `engine` (scheduler and worker) →
`kernels` → the mathematics in this folder. The last two never import the rest of
vLLM, so they run from a checkout on a machine that has only torch, numpy and triton.
"""
