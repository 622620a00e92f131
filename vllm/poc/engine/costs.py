"""What a decode round's steps cost on this host, learned from their times.

A step takes a fixed time, and a further time for each token. Steps of like size are
kept together, and their medians are fitted, so that a stall does not spoil the plan.
"""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

_SIZES_PER_DOUBLING = 4
# Until a decode step has been timed, its tokens are taken to cost this many of a
# prompt's, so that the first wave is sure to end early.
_UNTIMED_STEP = 3
_FEWEST_TIMES, _REFIT_STEPS = 3, 16
# Steps slow down as their nonces grow, by this much on average if attention is all that
# they cost. It is allowed for until a whole wave has been timed.
_MOST_GROWTH = 1.5
# Steps of one size cannot tell the two costs apart. At least this part is then taken
# as fixed, so that a smaller wave ends early and not late.
_LEAST_FIXED = 0.25
# That guess weighs as much as sizes that are spread by this fraction.
_GUESS_SPREAD = 0.1


class Costs(NamedTuple):
    """In seconds. A turn gives each running nonce one decode step."""

    turn: float
    """A turn's fixed cost, which is mostly that of reading the weights."""
    token: float
    """What each nonce's token adds to a turn."""
    prompt: float
    """A nonce's prompt."""
    pause: float
    """The fixed cost of stopping for a wave's prompts."""
    growth: float = 1
    """How much slower than this the turns to come may be."""

    def times(self, factor: float) -> "Costs":
        turn, token, prompt, pause = (factor * seconds for seconds in self[:4])
        return Costs(turn, token, prompt, pause, self.growth)


class Load(NamedTuple):
    """What a step holds."""

    num_tokens: int
    has_prompts: bool


class StepTimes:
    def __init__(self, seq_len: int, num_turns: int, num_stages: int) -> None:
        self._seq_len, self._num_stages = seq_len, num_stages
        self._steps_in_wave = num_turns * num_stages
        self._times: dict[tuple[bool, int], deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=max(self._steps_in_wave, _FEWEST_TIMES))
        )
        self._medians: dict[tuple[bool, int], tuple[float, float, int]] = {}
        self._num_decode_steps = 0

    def add(self, load: Load, seconds: float) -> None:
        key = load.has_prompts, round(_SIZES_PER_DOUBLING * math.log2(load.num_tokens))
        self._times[key].append((load.num_tokens, seconds))
        self._num_decode_steps += not load.has_prompts
        is_settled = len(self._times[key]) > _REFIT_STEPS and not load.has_prompts
        if not is_settled or self._num_decode_steps % _REFIT_STEPS == 0:
            self._medians.pop(key, None)

    def _points(self, has_prompts: bool) -> np.ndarray:
        """The tokens, seconds and number of steps of each size, smallest first."""
        keys = sorted(key for key in self._times if key[0] == has_prompts)
        for key in keys:
            if key not in self._medians:
                times = self._times[key]
                tokens, seconds = np.quantile(times, 0.5, axis=0, method="lower")
                self._medians[key] = tokens, seconds, len(times)
        return np.array([self._medians[key] for key in keys]).reshape(-1, 3).T

    def costs(self) -> Costs | None:
        """None until a prompt has been timed."""
        prompt_tokens, prompt_seconds, _ = self._points(has_prompts=True)
        if not len(prompt_tokens) or prompt_seconds[-1] <= 0:
            return None
        token = prompt_seconds[-1] / prompt_tokens[-1]
        # In a pipeline, the first prompts must pass every stage.
        prompts = self._seq_len * token, (self._num_stages - 1) * prompt_seconds[-1]
        tokens, seconds, counts = self._points(has_prompts=False)
        if self._num_decode_steps < _FEWEST_TIMES:
            return Costs(0, _UNTIMED_STEP * token, *prompts)

        weights = counts / counts.sum()
        size, time = weights @ tokens, weights @ seconds
        guess = min(token, (1 - _LEAST_FIXED) * time / size)
        strength = (_GUESS_SPREAD * size) ** 2
        slope = (weights @ ((tokens - size) * (seconds - time)) + strength * guess) / (
            weights @ (tokens - size) ** 2 + strength
        )
        step = min(max(slope, 0), time / size)
        turn = self._num_stages * (time - step * size)
        growth = _MOST_GROWTH if self._num_decode_steps < self._steps_in_wave else 1
        return Costs(turn, step, prompts[0], prompts[1] + turn, growth)

    def seconds(self, load: Load, costs: Costs) -> float:
        if load.has_prompts:
            return load.num_tokens * costs.prompt / self._seq_len
        return costs.turn / self._num_stages + load.num_tokens * costs.token
