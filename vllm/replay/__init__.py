"""Inference replay: force an executor's tokens, and report this model's logprobs."""
