"""`vllm parity`: does this fork decode the same tokens as plain vLLM?"""
