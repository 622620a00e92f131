"""Proof of Compute (PoC): a host shows that it holds a model and spends compute on it.

The host feeds the model inputs that are seeded by a block hash, its public key and a
number, the nonce. It publishes a short result for each nonce, the artifact, and a
validator computes a sample of them again. In the prefill scheme an artifact is a vector
(`projection`). In the decode scheme it is a sequence of points (`chain`).
planning-poc/protocol.md defines both.

To follow one nonce, read `service/routes.py`, `engine/scheduler.py` and
`engine/worker.py`. `cli` holds the `vllm poc` commands.

Imports run one way: `service` (the API server) and `engine` (scheduler and worker) →
`kernels` → the mathematics in this folder. The last two never import the rest of vLLM,
so they run from a checkout on a machine that has only torch, numpy and triton.
(`validation` also needs SciPy.)
"""
