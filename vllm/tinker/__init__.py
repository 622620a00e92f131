"""Sampling for RL code written against the Tinker API.

`mapping` turns a sample request into calls of `/inference/v1/generate`. `client` makes
those calls over HTTP, and `sampler` inside the server, for `routes` and `sdk_routes`.
Both build their results with `results`.
"""

from vllm.tinker.client import RemoteInferenceClient
from vllm.tinker.errors import SampleError

__all__ = ["RemoteInferenceClient", "SampleError"]
