"""`vllm parity`: check that this fork generates the same tokens as plain vLLM.

Start with `run`. It sends the same prompts to plain vLLM (the reference) and to the
fork in each of its `states`, and `compare` classifies any difference.
"""
