import pytest
import torch
import transformers as hf

from tests.support import tiny_models


@pytest.fixture(scope="session")
def wide_model(tiny_model, tmp_path_factory):
    """A tiny model with 2,048 tokens and two end-of-sequence ids."""
    path = tmp_path_factory.mktemp("wide")
    config = tiny_models.CONFIGS["qwen3"]()
    config.vocab_size, config.eos_token_id = 2048, [2, 3]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    hf.AutoTokenizer.from_pretrained(tiny_model("qwen3")).save_pretrained(path)
    return str(path)
