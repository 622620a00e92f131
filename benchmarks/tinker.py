"""`/sample` against `/inference/v1/generate`: `python -m benchmarks.tinker`."""

import argparse
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.timing import interleave, ratios, report
from tests.support.data import SMOLLM2
from tests.support.server import Server

NUM_PROMPTS = 2
NUM_SAMPLES = 8
PROMPT_TOKENS = 64
MAX_TOKENS = 32
NUM_TOKENS = NUM_PROMPTS * NUM_SAMPLES * MAX_TOKENS


def generate(server: Server, prompt: list[int]) -> int:
    """The cheapest call that gives the same: tokens and logprobs, and no text."""
    params = {"n": NUM_SAMPLES, "max_tokens": MAX_TOKENS, "seed": 0}
    params |= {"logprobs": 0, "ignore_eos": True, "detokenize": False}
    body = {"token_ids": prompt, "sampling_params": params}
    choices = server.ok("/inference/v1/generate", body)["choices"]
    return sum(len(choice["logprobs"]["content"]) for choice in choices)


def sample(server: Server, prompt: list[int]) -> int:
    body = {
        "prompt": {"chunks": [{"tokens": prompt}]},
        "num_samples": NUM_SAMPLES,
        "sampling_params": {"max_tokens": MAX_TOKENS, "seed": 0, "stop": []},
    }
    sequences = server.ok("/sample", body)["sequences"]
    return sum(len(sequence["logprobs"]) for sequence in sequences)


def measure(server: Server, rounds: int) -> None:
    rng = random.Random(0)

    def batch(call: Callable[[Server, list[int]], int]) -> None:
        # New prompts, so that neither case finds the other's in the prefix cache.
        prompts = [
            rng.choices(range(100, 200), k=PROMPT_TOKENS) for _ in range(NUM_PROMPTS)
        ]
        with ThreadPoolExecutor(NUM_PROMPTS) as pool:
            assert sum(pool.map(partial(call, server), prompts)) == NUM_TOKENS

    cases = {"/sample": partial(batch, sample), "generate": partial(batch, generate)}
    seconds = interleave(cases, rounds)
    print(
        f"{NUM_PROMPTS} prompts of {PROMPT_TOKENS} tokens at once, "
        f"each with {NUM_SAMPLES} samples of {MAX_TOKENS}"
    )
    for name, values in seconds.items():
        report(name, [NUM_TOKENS / value for value in values], "tokens/s")
    speeds = ratios(seconds["generate"], seconds["/sample"])
    report("/sample / generate", speeds, "x", "0.97")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to vllm serve."
    )
    parser.add_argument(
        "--model",
        default=SMOLLM2["model"],
        help="or 'tiny', a 4-layer model that leaves the server's own costs in view",
    )
    parser.add_argument("--rounds", type=int, default=15)
    args, server_args = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model
        if model == "tiny":
            from tests.support import tiny_models

            model = tiny_models.save("qwen3", Path(folder, "model"))
        command = ["vllm", "serve", model, "--enable-tinker", "--max-model-len=1024"]
        command += [f"--max-num-seqs={NUM_PROMPTS * NUM_SAMPLES}"]
        command += ["--kv-cache-memory-bytes=1G", *server_args]
        with Server(model, command=command, shared_cores=False) as server:
            measure(server, args.rounds)


if __name__ == "__main__":
    main()
