"""Chat as vLLM 0.30 serves it, which is the release that the Gonka network runs.

A validator replays an executor's answer and compares logprobs, and it repeats a request
that the executor refused. So a prompt, a grammar or a refusal that differs between the
two convicts one of them. All of this applies under VLLM_POC_PROFILE=gonka only.
"""
