"""Score noisy copies of a served model on sums, and name the best.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-perturb
python examples/random_search.py http://127.0.0.1:8000
"""

import argparse
import os
import random
import re
import sys
from typing import Any

import requests
from tqdm import tqdm

SHOTS = "12 + 25 = 37\n48 + 16 = 64\n"


class Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def call(self, method: str, path: str, body: Any = None) -> Any:
        reply = requests.request(
            method, self._url + path, json=body, headers=self._headers, timeout=600
        )
        if not reply.ok:
            sys.exit(f"{path} answered {reply.status_code}: {reply.text}")
        return reply.json()


def score(server: Server, terms: list[dict], sums: list[tuple[int, int]]) -> float:
    """The share of the sums that the base plus `terms` gets right."""
    server.call("PUT", "/perturbation", terms)
    prompts = [f"{SHOTS}{a} + {b} =" for a, b in sums]
    body = {"prompt": prompts, "max_tokens": 5, "temperature": 0}
    right = 0
    for choice in server.call("POST", "/v1/completions", body)["choices"]:
        answer = re.findall(r"\d+", choice["text"])[:1]
        right += answer == [str(sum(sums[choice["index"]]))]
    return right / len(sums)


def search(server: Server, num_seeds: int, sigma: float, num_questions: int) -> None:
    rng = random.Random(0)
    train, held_out = (
        [(rng.randrange(10, 50), rng.randrange(10, 50)) for _ in range(num_questions)]
        for _ in range(2)
    )
    scores: dict[int, float] = {}
    with tqdm(range(num_seeds), unit="seed") as bar:
        for seed in bar:
            scores[seed] = score(server, [{"seed": seed, "sigma": sigma}], train)
            bar.set_postfix(best=f"{max(scores.values()):.0%}")

    # The best of many scores is flattered by luck, hence the second set of sums.
    print(f"{'':10}{'search':>8}{'held out':>10}")
    base = score(server, [], train), score(server, [], held_out)
    print(f"{'base':10}{base[0]:8.0%}{base[1]:10.0%}")
    best = sorted(scores, key=lambda seed: -scores[seed])[:3]
    for seed in best:
        again = score(server, [{"seed": seed, "sigma": sigma}], held_out)
        print(f"seed {seed:<5}{scores[seed]:8.0%}{again:10.0%}")
    print(f"Keep one: vllm perturb export MODEL OUT --seed {best[0]} --sigma {sigma}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--sigma", type=float, default=0.002)
    parser.add_argument("--questions", type=int, default=32)
    args = parser.parse_args()
    if min(args.seeds, args.questions) < 1:
        parser.error("--seeds and --questions must be at least 1")
    server = Server(args.url, args.api_key)
    try:
        before = server.call("GET", "/perturbation")
        try:
            search(server, args.seeds, args.sigma, args.questions)
        finally:
            server.call("PUT", "/perturbation", before)
    except requests.RequestException as error:
        sys.exit(f"{args.url}: {error}")


if __name__ == "__main__":
    main()
