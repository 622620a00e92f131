"""Ask PoC about every generative class in vLLM's registry, without weights."""

import os

# Some default configurations name a model on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"
# Or the CPU flavour would hide Triton from the models that import it.
os.environ["TRITON_INTERPRET"] = "1"
