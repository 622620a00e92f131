"""Ask PoC about every generative class in vLLM's registry, without weights."""
