"""Chat as vLLM 0.30 serves it, which is the release that the Gonka network runs.

The network checks the host that answered a request (the executor) on another host (the
validator), which replays the answer and compares logprobs, or repeats a request that
was refused. If the two differ in a prompt, a grammar or a refusal, one of them is
convicted of cheating.

All of this applies under VLLM_POC_PROFILE=gonka only. Start with `routes`, which
attaches `body` and `renderer` to the server. `masks` runs in the engine core.
"""
