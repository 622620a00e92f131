"""What a request at each of the fork's limits costs the API server.

    python -m benchmarks.limits

It starts its own server on loopback, with a tiny model. For each request it prints:

hold    the most CPU time that the API server spent while one call of /health waited.
        Unlike the wait itself, that hardly depends on what else the machine runs.
memory  how far the server's resident memory rose, and that over the body's size.

Work that is accepted is cancelled after a few seconds, but a reply with logprobs is
read to its end. The group "longest" runs only if it is named. It needs Linux.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import requests

from tests.support import tiny_models
from tests.support.client import POW
from tests.support.server import ONE_PROCESS, Server
from vllm.fork.bodies import MAX_CONTAINERS, MAX_PIECE_BYTES
from vllm.perturb.state import MAX_TERMS
from vllm.poc.service.schemas import MAX_NONCES, MAX_POINTS
from vllm.tinker import wire
from vllm.tinker.mapping import GENERATE_PATH
from vllm.tinker.schemas import MAX_CHUNKS, MAX_SAMPLES

LONGEST_HOLD = 0.5
LONGEST_CONTEXT = 400_000  # Of the network's models.
WATCH_SECONDS = 3
PROBE_SECONDS = 0.01  # Between two probes.
FLAGS = ["--enable-poc", "--enable-perturb", "--enable-tinker", "--max-num-seqs=256"]
# A model that attends to so few positions runs a long context in seconds.
SHALLOW = {
    "num_hidden_layers": 1,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 32,
    "max_position_embeddings": LONGEST_CONTEXT,
}
OPTIONAL_ROUTES = {
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_ENABLE_COHERE_API": "1",
}
LONG_FLAGS = [
    "--enable-replay",
    "--enable-tinker",
    "--max-num-seqs=256",
    f"--max-model-len={LONGEST_CONTEXT}",
    "--max-num-batched-tokens=4096",
    "--kv-cache-memory-bytes=1G",
]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Freed blocks go back to the system, so that a case does not reuse the last one's.
PROMPT_FREES = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}

Case = tuple[str, str, list[Any]]
"""A title, a path, and the bodies that are sent at once."""


def _keys(count: int) -> dict[str, int]:
    return {f"k{index}": 0 for index in range(count)}


def poc_cases(server: Server) -> Iterator[Case]:
    def validation(count: int, answer: dict[str, Any], **fields: Any) -> list[Any]:
        nonces = list(range(count))
        given = {"artifacts": [{"nonce": nonce} | answer for nonce in nonces]}
        return [server.body(nonces=nonces, validation=given, **fields)]

    def junk(value: Any) -> list[Any]:
        return [server.body(nonces=[], junk=value)]

    path = f"{POW}/generate"
    yield "100,000 nonces", path, [server.body(nonces=list(range(MAX_NONCES)))]
    yield "100,000 vectors", path, validation(MAX_NONCES, {"vector_b64": "A" * 32})
    for steps in (257, MAX_POINTS // MAX_NONCES):
        count = min(MAX_NONCES, MAX_POINTS // steps)
        points = {"vector_b64": "", "k_points_steps": [n % 16 for n in range(steps)]}
        bodies = validation(count, points, decode=True, max_tokens=steps - 1)
        yield f"{count:,} trajectories", path, bodies
    for count in (150_000, 300_000):
        yield f"{count:,} unknown params", path, [server.body(params=_keys(count))]
    for title, item, size in [
        ("zeros", 0, 2),
        ("floats", 0.12345678, 11),
        ("long integers", 10**4000, 4002),
    ]:
        piece = [item] * (MAX_PIECE_BYTES // size - 1000)
        yield f"arrays of {title}", path, junk(dict.fromkeys("abcd", piece))
    yield "400,000 arrays", path, junk([[1234567, 12345678]] * (MAX_CONTAINERS - 10))


def tinker_cases(server: Server) -> Iterator[Case]:
    def sample(chunks: list[list[int]], **fields: Any) -> dict[str, Any]:
        prompt = {"chunks": [{"tokens": tokens} for tokens in chunks]}
        return {"prompt": prompt, "sampling_params": {"max_tokens": 8}} | fields

    for count in (MAX_CHUNKS, 200_000):
        yield f"{count:,} one-token chunks", "/sample", [sample([[5]] * count)]
    yield "3,000,000 tokens", "/sample", [sample([[123456] * 1_000_000] * 3)]
    session = server.ok("/api/v1/create_session")["session_id"]
    common = sample([[5] * 500], num_samples=MAX_SAMPLES)
    common["sampling_session_id"] = f"{session}:0:{server.model}"
    bodies = [common | {"seq_id": index} for index in range(8)]
    yield "8 times 1,024 samples", "/api/v1/asample", bodies
    server.ok(f"/api/v1/sessions/{session}/finish")


def perturb_cases(_: Server) -> Iterator[Case]:
    for count in (90_000, 300_000):
        yield f"{count:,} unknown keys", "/perturb", [_keys(count)]
    terms = [{"seed": seed, "sigma": 0} for seed in range(MAX_TERMS)]
    yield "4,096 terms", "/perturbation", [terms]


def _tokens(count: int) -> list[int]:
    """Any byte but the EOS, so many are parts of characters and slow to decode."""
    return random.Random(count).choices(range(3, tiny_models.VOCAB_SIZE), k=count)


def _chat(count: int, top: int, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Hello"}]
    settings = {"logprobs": True, "top_logprobs": top, "ignore_eos": True}
    return {"messages": messages, "max_tokens": count} | settings | fields


def _replay(count: int, top: int, **fields: Any) -> dict[str, Any]:
    others = [str(100_000 + index) for index in range(top)]
    claim = [{"token": str(token), "top_tokens": others} for token in _tokens(count)]
    return _chat(count, top, enforced_tokens={"tokens": claim}, **fields)


def _scoring_cases(server: Server, count: int, top: int) -> Iterator[Case]:
    """Those that take one pass over `count` tokens."""
    yield f"replay {count:,}, top {top}", CHAT, [_replay(count, top)]
    yield "  streamed", CHAT, [_replay(count, top, stream=True)]
    yield "  audited", CHAT, [_replay(count, top, audit=True, seed=1)]
    long = [{"role": "user", "content": "a" * count}]
    scored = _chat(1, top, messages=long, prompt_logprobs=top)
    yield f"prompt {count:,}, top {top}", CHAT, [scored]
    echo = {"prompt": _tokens(count), "echo": True, "logprobs": top, "max_tokens": 1}
    yield "  echoed", COMPLETIONS, [echo]
    yield "  echoed, streamed", COMPLETIONS, [echo | {"stream": True}]
    params = {"max_tokens": 1, "logprobs": top, "prompt_logprobs": top}
    yield (
        "  as ids",
        GENERATE_PATH,
        [{"token_ids": _tokens(count), "sampling_params": params}],
    )
    sample = {
        "prompt": {"chunks": [{"tokens": _tokens(count)}]},
        "sampling_params": {"max_tokens": 1, "stop": ["\n"]},
        "prompt_logprobs": True,
        "topk_prompt_logprobs": top,
    }
    yield "  sampled from", "/sample", [sample]
    session = server.ok("/api/v1/create_session")["session_id"]
    sample |= {"sampling_session_id": f"{session}:0:{server.model}", "seq_id": 0}
    future = {"request_id": server.ok("/api/v1/asample", sample)["request_id"]}
    while server.post("/api/v1/retrieve_future", future).status_code == 408:
        pass
    yield "  as protobuf", "/api/v1/retrieve_future", [future]
    server.ok(f"/api/v1/sessions/{session}/finish")


def logprobs_cases(server: Server) -> Iterator[Case]:
    yield "replay 16,000, top 5", CHAT, [_replay(16_000, 5)]
    yield from _scoring_cases(server, 16_000, 20)
    yield "12 replays of 1,900", CHAT, [_replay(1900, 5)] * 12
    yield "128 replays of 500", CHAT, [_replay(500, 20)] * 128
    yield "  streamed", CHAT, [_replay(500, 20, stream=True)] * 128
    yield "claim of 1,000,000", CHAT, [_replay(1_000_000, 0)]
    yield "  with 5 top tokens", CHAT, [_replay(1_000_000, 5)]
    yield "  with 20 top tokens", CHAT, [_replay(1_000_000, 20)]
    yield "answer 16,000, top 20", CHAT, [_chat(16_000, 20)]
    yield "64 answers of 500", CHAT, [_chat(500, 20)] * 64
    yield "  streamed", CHAT, [_chat(500, 20, stream=True)] * 64
    choices = _chat(1000, 20, n=16, stream=True, stream_interval=1000)
    yield "16 choices in one chunk", CHAT, [choices]
    text = {"prompt": "Hello", "max_tokens": 1000, "logprobs": 20, "ignore_eos": True}
    yield "16 texts of 1,000", COMPLETIONS, [text | {"n": 16}]
    response = {"input": "Hello", "max_output_tokens": 4000, "ignore_eos": True}
    response["store"] = False
    response |= {"include": ["message.output_text.logprobs"], "top_logprobs": 20}
    yield "response 4,000, top 20", "/v1/responses", [response]
    yield "  streamed", "/v1/responses", [response | {"stream": True}]
    stored = response | {"store": True, "max_output_tokens": 16_000}
    yield "stored response 16,000", "/v1/responses", [stored]
    cohere = {"model": server.model, "messages": _chat(1, 0)["messages"]}
    cohere |= {"max_tokens": 16_000, "logprobs": True, "temperature": 0}
    yield "Cohere, up to 16,000", "/cohere/v2/chat", [cohere]
    sample = {
        "prompt": {"chunks": [{"tokens": [5]}]},
        "sampling_params": {"max_tokens": 1000, "stop": []},
        "num_samples": 64,
        "topk_sample_logprobs": 20,
    }
    yield "64 samples of 1,000", "/sample", [sample]


def longest_cases(server: Server) -> Iterator[Case]:
    count = LONGEST_CONTEXT - 10
    yield from _scoring_cases(server, count, 5)
    yield f"replay {count:,}, top 20", CHAT, [_replay(count, 20)]


def _bytes_of(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def measure(
    server: Server, title: str, path: str, bodies: list[Any], goes_on: bool
) -> float:
    """Prints a row, and returns the hold."""
    pid = server.process.pid
    process = psutil.Process(pid)
    texts = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]
    method = "PUT" if path == "/perturbation" else "POST"

    def send(text: bytes) -> int:
        headers = {"Content-Type": "application/json", "Accept": wire.MEDIA_TYPE}
        url = server.url + path
        reply = requests.request(method, url, data=text, headers=headers)
        assert b'data: {"error"' not in reply.content[-2000:], title
        return reply.status_code

    def probe() -> float:
        before = sum(process.cpu_times()[:2])
        server.get("/health")
        return sum(process.cpu_times()[:2]) - before

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    resident, hold = _bytes_of(pid, "VmRSS"), 0.0
    start = time.monotonic()
    with ThreadPoolExecutor(len(texts)) as pool:
        replies = [pool.submit(send, text) for text in texts]
        while not all(reply.done() for reply in replies):
            hold = max(hold, probe())
            time.sleep(PROBE_SECONDS)
    seconds = time.monotonic() - start
    status = max(reply.result() for reply in replies)
    deadline = time.monotonic() + WATCH_SECONDS * (goes_on and status == 200)
    while time.monotonic() < deadline:
        hold = max(hold, probe())
    rise, size = _bytes_of(pid, "VmHWM") - resident, sum(map(len, texts))
    if goes_on:
        server.stop()
    print(
        f"{title:<26}{path:<24}{status:>6}{size / 1e6:>8.2f}{hold:>8.2f}"
        f"{rise / 1e6:>8.0f}{rise / size:>10.1f}{seconds:>9.1f}",
        flush=True,
    )
    return hold


Group = Callable[[Server], Iterator[Case]]
BODIES: dict[str, Group] = {
    "perturb": perturb_cases,
    "poc": poc_cases,
    "tinker": tinker_cases,
}
REPLIES: dict[str, Group] = {"logprobs": logprobs_cases, "longest": longest_cases}


def run(names: list[str], folder: Path) -> Iterator[float]:
    """The hold of each case in those groups."""
    for groups, changes, flags, env in [
        (BODIES, {}, FLAGS, PROMPT_FREES),
        (REPLIES, SHALLOW, LONG_FLAGS, OPTIONAL_ROUTES),
    ]:
        if not (chosen := [groups[name] for name in names if name in groups]):
            continue
        model = tiny_models.save("qwen3", folder / min(groups), **changes)
        with Server(model, *flags, env=ONE_PROCESS | env) as server:
            for group in chosen:
                for case in group(server):
                    yield measure(server, *case, goes_on=groups is BODIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=BODIES | REPLIES, default=[*BODIES, "logprobs"]
    )
    args = parser.parse_args()
    print(f"{'':<50}status      MB  hold s  memory     times  seconds")
    with tempfile.TemporaryDirectory() as folder:
        hold = max(run(args.only, Path(folder)))
    sys.exit(0 if hold < LONGEST_HOLD else "A request held the server too long.")


if __name__ == "__main__":
    main()
