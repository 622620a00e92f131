"""What replays and the network's noise cost on a CPU: `python -m benchmarks.replay`.

Times are CPU time, so that other work on the machine does not count.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil
from transformers import AutoConfig, AutoTokenizer

from benchmarks import answers
from benchmarks.answers import Json
from benchmarks.detection import MODEL
from benchmarks.timing import interleave, ratios, report, report_mean
from tests.support.server import INSPECTED, Server

# Memory goes first, since the allocator keeps what the other cases free.
NAMES = ["memory", "prefill", "stepping", "noise"]
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SETTINGS: dict[str, Json] = {
    "plain": {},
    "penalties": PENALTIES,
    "a grammar": {"structured_outputs": {"json": {"type": "array", "items": _PERSON}}},
    "an audit": {"audit": True},
    "top-p": {"top_p": 0.95},
}
_CONFIG = AutoConfig.from_pretrained(MODEL)


def replay_of_json(length: int) -> Json:
    """The replay of an answer that the grammar of SETTINGS accepts."""
    names = answers.SUBJECTS * length
    people = [{"name": names[age], "age": age} for age in range(length // 4)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    token_ids = tokenizer.encode(json.dumps(people), truncation=True, max_length=length)
    claim = answers.claim({"choices": [{"token_ids": token_ids}]})
    return answers.request("List some people.", length) | claim


class Benchmark:
    def __init__(self, server: Server, args: argparse.Namespace) -> None:
        self._server, self._args = server, args
        self._ask = partial(answers.ask, server)

    def _server_seconds(self) -> float:
        """Of all its processes: the core makes masks, and the front end writes JSON."""
        front = psutil.Process(self._server.process.pid)
        return sum(sum(p.cpu_times()[:2]) for p in [front, *front.children(True)])

    def _time(self, cases: dict[str, Callable], rounds: int) -> dict[str, list[float]]:
        return interleave(cases, rounds, clock=self._server_seconds)

    def prefill(self) -> None:
        for length in self._args.lengths:
            body = replay_of_json(length)
            [reply] = self._ask([body | SETTINGS["a grammar"]])
            [choice] = reply["choices"]
            logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
            assert min(logprobs) > -9999, "the grammar rejected the answer"
            prompt = reply["prompt_token_ids"] + choice["token_ids"]
            print(f"{length} tokens of answer, {len(prompt)} in all, against a prefill")
            echo = self._server.completion(prompt, 1, prompt_logprobs=5)
            cases: dict[str, Callable] = {
                name: partial(self._ask, [body | fields])
                for name, fields in SETTINGS.items()
            }
            cases["prefill"] = partial(self._ask, [echo], "/v1/completions")
            seconds = self._time(cases, self._args.rounds)
            report("prefill with prompt_logprobs", seconds["prefill"], "s")
            for name in SETTINGS:
                quotients = ratios(seconds[name], seconds["prefill"])
                report(name, quotients, "x", "1.3 at most")

    def stepping(self) -> None:
        length = self._args.lengths[0]
        prompts = answers.prompts(answers.SUBJECTS)[: self._args.batch]
        asked = [answers.request(prompt, length) for prompt in prompts]
        claims = map(answers.claim, self._ask(asked))
        bodies = [body | claim for body, claim in zip(asked, claims, strict=True)]
        replies: dict[str, list[Json]] = {}

        def replay(mode: str, count: int) -> None:
            replies[mode] = self._ask(b | {"replay_mode": mode} for b in bodies[:count])

        for count in 1, len(bodies):
            print(f"{count} at once, of {length} tokens")
            cases = {m: partial(replay, m, count) for m in ("stepwise", "one-pass")}
            seconds = self._time(dict(cases), self._args.stepping_rounds)
            report("one pass", seconds["one-pass"], "s")
            report("gain over stepping", ratios(*seconds.values()), "x")
            pairs = zip(replies["stepwise"], replies["one-pass"], strict=True)
            found = [answers.similarities(*pair)[-1] for pair in pairs]
            report("similarity of the two", found, "")

    def noise(self) -> None:
        """A batch without a seed samples with stock's code, on the same server."""
        server, count = self._server, self._args.batch
        print(f"Chat with the network's noise, {count} requests of 1 in and 4 out")
        body = server.completion([[100 + i] for i in range(count)], 4, temperature=0.7)
        server.rpc("watch_cpu")
        server.rpc("watch_sampler")
        sampling: dict[int | None, list[float]] = {1: [], None: []}

        def chat(seed: int | None) -> None:
            before = server.rpc("sampler_seconds")
            server.ok("/v1/completions", body | {"seed": seed})
            sampling[seed].append(float(server.rpc("sampler_seconds")) - float(before))

        seconds = interleave(
            {"ours": partial(chat, 1), "stock": partial(chat, None)},
            self._args.noise_rounds,
            clock=lambda: float(server.rpc("cpu_seconds")),
        )
        for name, times in zip(seconds, sampling.values(), strict=True):
            shares = 100 * np.divide(times[1:], seconds["stock"])
            report(f"sampling, {name}", list(shares), "% of stock's step")
        speeds = ratios(seconds["stock"], seconds["ours"])
        report_mean("speed, ours / stock", speeds, "0.99")

    def memory(self) -> None:
        print("The engine's resident memory in an audit with penalties, in one step")
        take_peak = partial(self._server.rpc, "take_peak_mib")
        take_peak()
        print(f"  idle: {take_peak()} MiB")
        for length in 1024, _CONFIG.max_position_embeddings - 40:
            [reply] = self._ask([replay_of_json(length) | PENALTIES | {"audit": True}])
            assert reply["audit"]["n_tokens"] == length
            logits = 4 * length * _CONFIG.vocab_size >> 20
            print(f"  {length} tokens: {take_peak()} MiB; all logits: {logits} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stepping-rounds", type=int, default=2)
    parser.add_argument("--noise-rounds", type=int, default=30)
    args = parser.parse_args()
    context = _CONFIG.max_position_embeddings
    flags = [f"--max-model-len={context}", f"--max-num-batched-tokens={context}"]
    flags += ["--no-enable-prefix-caching"]
    flags += ["--worker-extension-cls=benchmarks.replay_probe.ReplayProbe"]
    with answers.serve(MODEL, args.dtype, *flags, env=INSPECTED) as server:
        benchmark = Benchmark(server, args)
        for name in args.only:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
