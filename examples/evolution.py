"""Teach a served model, by evolution strategies, to answer a country with its capital.

vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-perturb --perturb-members 64
python examples/evolution.py http://127.0.0.1:8000 [MORE URLS] [--resume VERSION]
"""

import argparse
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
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
MAX_IN_FLIGHT = 256

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("urls", nargs="+", help="servers that share the members")
parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
parser.add_argument("--generations", type=int, default=16, help="in the whole run")
parser.add_argument("--pairs", type=int, default=32, help="of opposite members")
parser.add_argument("--sigma", type=float, default=0.005)
parser.add_argument("--step", type=float, default=0.02)
parser.add_argument("--signs", action="store_true", help="count only which is better")
parser.add_argument("--resume", metavar="VERSION", help="one that was printed")
parser.add_argument("--plot", default="evolution.png")
args = parser.parse_args()
first, *others = args.urls
rng = random.Random(0)


def call(method: str, url: str, **body: Any) -> Any:
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    reply = requests.request(
        method, url, json=body or None, headers=headers, timeout=3600
    )
    if not reply.ok:
        raise SystemExit(f"{url} answered {reply.status_code}: {reply.text}")
    return reply.json()


def agreed_version() -> dict[str, Any]:
    versions = [call("GET", f"{url}/perturbation/version") for url in args.urls]
    if len({each["weight_version"] for each in versions}) > 1:
        found = dict(zip(args.urls, versions, strict=True))
        raise SystemExit(f"The servers' weights differ, so --resume one: {found}")
    return versions[0]


def resume(version: str) -> None:
    """The first server finds it in its journal, and the others follow its recipe."""
    call("POST", f"{first}/perturbation/resume", base_version=version)
    recipe = call("GET", f"{first}/perturbation/recipe")
    for url in others:
        call("PUT", f"{url}/perturbation/recipe", **recipe)


def fitness(url: str, member: str, country: str, capital: str) -> float:
    """The logprob that a member gives to the right answer."""
    prompt = f"Q: {country}\nA:"
    body = {"prompt": f"{prompt} {capital}", "max_tokens": 0, "echo": True}
    reply = call("POST", f"{url}/v1/completions", model=member, logprobs=0, **body)
    scored = reply["choices"][0]["logprobs"]
    tokens = zip(scored["text_offset"], scored["token_logprobs"], strict=True)
    return sum(logprob for offset, logprob in tokens if offset >= len(prompt))


def accuracy(pairs: list[list[str]]) -> float:
    """The percentage of these that the base answers with the capital."""
    body = {"prompt": [f"Q: {country}\nA:" for country, _ in pairs], "max_tokens": 3}
    reply = call("POST", f"{first}/v1/completions", temperature=0, **body)
    answers = [(c["text"].strip(), pairs[c["index"]][1]) for c in reply["choices"]]
    return 100 * fmean(text.startswith(capital) for text, capital in answers)


def draw() -> tuple[list[str], list[list[str]]]:
    """The next generation's members, and a fact for each."""
    seeds = [rng.getrandbits(32) for _ in range(args.pairs)]
    members = [f"base@seed={seed},sigma={args.sigma}" for seed in seeds]
    return members, rng.choices(TRAINING, k=args.pairs)


def evolve(version: str) -> None:
    """Score pairs of opposite members, and move every server towards the better."""
    members, facts = draw()
    trials = [
        (url, member + sign, *fact)
        for member, fact, url in zip(members, facts, cycle(args.urls))
        for sign in ("", ",negate")
    ]
    with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
        scores = list(pool.map(lambda trial: fitness(*trial), trials))
        gains = [a - b for a, b in zip(scores[::2], scores[1::2], strict=True)]
        if args.signs:  # A score's last bits depend on its batch and its server.
            gains = [(gain > 0) - (gain < 0) for gain in gains]
        scale = args.step / args.sigma / (sum(map(abs, gains)) or 1)
        weighted = [
            {"model": member, "weight": gain * scale}
            for member, gain in zip(members, gains, strict=True)
        ]
        body = {"members": weighted, "if_version": version}
        list(pool.map(lambda url: call("POST", f"{url}/commit", **body), args.urls))


if args.resume:
    resume(args.resume)
version, curve = agreed_version(), {}
start = version["num_commits"]
for _ in range(start):  # So that a resumed run draws what it would have.
    draw()
for generation in range(start, max(start, args.generations) + 1):
    if generation > start:
        evolve(version["weight_version"])
        version = agreed_version()
    line = f"generation {generation:2}: {version['base_version']}"
    if generation % 2 == 0 or generation >= args.generations:
        seen, unseen = curve[generation] = accuracy(TRAINING), accuracy(HELD_OUT)
        line += f", {seen:3.0f}% seen, {unseen:3.0f}% held out"
    print(line, flush=True)
figure = Figure(figsize=(6, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), "o-", label=["trained on", "held out"])
axes.set(xlabel="generation", ylabel="capitals answered (%)", ylim=(-3, 103))
axes.legend()
figure.savefig(args.plot, dpi=120)
print(f"Wrote {args.plot}. The servers keep the new weights.")
