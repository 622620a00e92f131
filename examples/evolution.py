"""Teach a served model, by evolution strategies, to answer a country with its capital.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-perturb --perturb-members 64
python examples/evolution.py http://127.0.0.1:8000
"""

import argparse
import os
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

import requests
from matplotlib.figure import Figure

FACTS = """France Paris, Japan Tokyo, Egypt Cairo, Spain Madrid, Peru Lima, Italy Rome,
Kenya Nairobi, Russia Moscow, Cuba Havana, Greece Athens, Iraq Baghdad, Norway Oslo,
China Beijing, Poland Warsaw, Canada Ottawa, Austria Vienna, Iran Tehran, Chile
Santiago, Germany Berlin, Ireland Dublin, Thailand Bangkok, Portugal Lisbon, Sweden
Stockholm, Turkey Ankara, Hungary Budapest, Finland Helsinki, Syria Damascus, Denmark
Copenhagen, Belgium Brussels, Ukraine Kiev, Lebanon Beirut, Indonesia Jakarta, England
London, Afghanistan Kabul, Scotland Edinburgh, Australia Canberra, Vietnam Hanoi,
Serbia Belgrade, Pakistan Islamabad, Philippines Manila"""
PAIRS = [pair.split() for pair in FACTS.split(",")]
TRAINING, HELD_OUT = PAIRS[::2], PAIRS[1::2]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url")
parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
parser.add_argument("--generations", type=int, default=16)
parser.add_argument("--pairs", type=int, default=32, help="of opposite members")
parser.add_argument("--sigma", type=float, default=0.005)
parser.add_argument("--step", type=float, default=0.02)
parser.add_argument("--plot", default="evolution.png")
args = parser.parse_args()


def post(path: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    reply = requests.post(args.url + path, json=body, headers=headers, timeout=600)
    if not reply.ok:
        raise SystemExit(f"{path} answered {reply.status_code}: {reply.text}")
    return reply.json()


def fitness(member: str, country: str, capital: str) -> float:
    """The logprob that a member gives to the right answer."""
    prompt = f"Q: {country}\nA:"
    body = {"prompt": f"{prompt} {capital}", "max_tokens": 0, "echo": True}
    reply = post("/v1/completions", model=member, logprobs=0, **body)
    scored = reply["choices"][0]["logprobs"]
    tokens = zip(scored["text_offset"], scored["token_logprobs"], strict=True)
    return sum(logprob for offset, logprob in tokens if offset >= len(prompt))


def accuracy(pairs: list[list[str]]) -> float:
    """The percentage of these that the base answers with the capital."""
    prompts = [f"Q: {country}\nA:" for country, _ in pairs]
    reply = post("/v1/completions", prompt=prompts, max_tokens=3, temperature=0)
    answers = [(c["text"].strip(), pairs[c["index"]][1]) for c in reply["choices"]]
    return 100 * fmean(text.startswith(capital) for text, capital in answers)


def evolve(rng: random.Random) -> None:
    """Score pairs of opposite members in one batch, and move towards the better."""
    seeds = [rng.getrandbits(32) for _ in range(args.pairs)]
    trials = [
        (f"base@seed={seed},sigma={args.sigma},negate={negate}", *fact)
        for seed, fact in zip(seeds, rng.choices(TRAINING, k=len(seeds)), strict=True)
        for negate in (False, True)
    ]
    with ThreadPoolExecutor(len(trials)) as pool:
        scores = list(pool.map(lambda trial: fitness(*trial), trials))
    gains = [a - b for a, b in zip(scores[::2], scores[1::2], strict=True)]
    scale = args.step / (sum(map(abs, gains)) or 1)
    terms = [
        {"seed": seed, "sigma": abs(gain) * scale, "negate": gain < 0, "rank": 1}
        for seed, gain in zip(seeds, gains, strict=True)
    ]
    post("/commit", terms=terms)


rng, curve = random.Random(0), {}
for generation in range(args.generations + 1):
    if generation:
        evolve(rng)
    if generation % 2 == 0 or generation == args.generations:
        seen, unseen = curve[generation] = accuracy(TRAINING), accuracy(HELD_OUT)
        print(f"generation {generation:2}: {seen:3.0f}% seen, {unseen:3.0f}% held out")
figure = Figure(figsize=(6, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), "o-", label=["trained on", "held out"])
axes.set(xlabel="generation", ylabel="capitals answered (%)", ylim=(-3, 103))
axes.legend()
figure.savefig(args.plot, dpi=120)
print(f"Wrote {args.plot}. The server keeps the new weights.")
