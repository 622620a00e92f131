"""Make a model likelier to say a text, by evolution strategies, without a server.

python examples/in_process.py
"""

import random

from vllm import LLM, SamplingParams
from vllm.config.perturb import PerturbConfig
from vllm.perturb.local import LocalWeights

TEXT = "Q: Peru\nA: Lima"
NUM_PAIRS, SIGMA, STEP = 16, 0.002, 0.004


def scores(llm: LLM, models: list[str]) -> list[float]:
    """The logprob that each member gives to the text. They all share a batch."""
    outputs = llm.generate(
        [TEXT] * len(models),
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        lora_request=LocalWeights.of(llm).members(models),
        use_tqdm=False,
    )
    texts = (filter(None, output.prompt_logprobs or ()) for output in outputs)
    return [sum(t.logprob for row in rows for t in row.values()) for rows in texts]


def train(llm: LLM, generations: int) -> list[float]:
    """The base's score at the start, and after each generation."""
    weights, rng = LocalWeights.of(llm), random.Random(0)
    curve = scores(llm, ["base"])
    for _ in range(generations):
        seeds = [rng.getrandbits(32) for _ in range(NUM_PAIRS)]
        members = [f"base@seed={seed},sigma={SIGMA}" for seed in seeds]
        both = scores(llm, members + [f"{member},negate" for member in members])
        gains = {m: both[i] - both[NUM_PAIRS + i] for i, m in enumerate(members)}
        scale = STEP / SIGMA / (sum(map(abs, gains.values())) or 1)
        report = weights.commit({m: gain * scale for m, gain in gains.items()})
        curve += scores(llm, ["base"])
        print(f"{report['weight_version']}: {curve[-2]:.2f} to {curve[-1]:.2f}")
    return curve


if __name__ == "__main__":
    train(
        LLM(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            perturb_config=PerturbConfig(members=2 * NUM_PAIRS),
            dtype="float32",
            max_model_len=64,
            kv_cache_memory_bytes=1 << 29,
            enforce_eager=True,
        ),
        generations=3,
    )
