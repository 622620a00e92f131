"""Chat and `/sample` on a running server, against the oracle."""

from benchmarks.gpu.results import Check
from benchmarks.gpu.subject import PROMPTS, Answer, Subject
from tests.support.checks import long_prompt


def chat(subject: Subject) -> Check:
    yield subject.logprobs("a batch", subject.greedy(PROMPTS[:3]))
    # The second finds the first in the prefix cache.
    for length in (100, 300):
        answers = subject.greedy([long_prompt(length)])
        yield subject.logprobs(f"a prompt of {length}", answers)


def sample(subject: Subject) -> Check:
    # The null GPU reports every token as 0, and the route looks the prompt's tokens up.
    prompt = [0] * 20 if subject.is_null else long_prompt(20)
    reply = subject.server.ok(
        "/sample",
        {
            "prompt": {"chunks": [{"tokens": prompt}]},
            "num_samples": 3,
            "sampling_params": {"max_tokens": 8, "seed": 0, "stop": []},
            "prompt_logprobs": True,
        },
    )
    samples = [Answer(prompt, s["tokens"], s["logprobs"]) for s in reply["sequences"]]
    yield "3 samples differ", len({tuple(each.tokens) for each in samples}) == 3
    yield subject.logprobs("the samples", samples)
    scored = Answer(prompt[:1], prompt[1:], reply["prompt_logprobs"][1:])
    yield subject.logprobs("the prompt", [scored])
