"""An epoch: chat, a round that starts in mid-chat, and validation beside more chat."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from threading import Event

import requests

from tests.judge.api_node import ApiNode, Round
from tests.judge.gateway import STREAMED, Answer, Body, Gateway, chat
from tests.judge.ledger import MODEL, PATIENCE_SECONDS, Host, Ledger

USERS_FIELDS: list[Body] = [
    {"temperature": 0},
    {"temperature": 0.6, "top_p": 0.95, "max_tokens": 110, "min_tokens": 100},
    {"top_k": 40, "frequency_penalty": 0.5, "max_tokens": 110, "min_tokens": 100},
    {"logprobs_mode": "raw_logprobs", "min_p": 0.1, "top_logprobs": 20},
    {"max_tokens": 1},
    # The furthest that the gateway lets these fields go.
    {"bad_words": [f"{number:02}" * 64 for number in range(64)]},
    {"stop_token_ids": [3 + number % 200 for number in range(300)], "min_tokens": 8},
    {"repetition_penalty": 1e-33},
]
_ENDLESS = {"max_tokens": 900, "min_tokens": 900}
_BEGUN = re.compile(r"^vllm:time_to_first_token_seconds_count\{.* (\S+)$", re.M)


def _long_requests() -> list[Body]:
    completion = {"model": MODEL, "prompt": "Once upon a time", "seed": 1} | _ENDLESS
    return [
        request | form
        for request in (chat(1, **_ENDLESS), chat(2, n=2, **_ENDLESS), completion)
        for form in ({}, STREAMED)
    ]


def _num_begun(host: Host) -> float:
    """The answers that have had their first token so far."""
    text = requests.get(f"{host.url}/metrics", timeout=PATIENCE_SECONDS).text
    return sum(map(float, _BEGUN.findall(text)))


def _wait_until_begun(host: Host, count: float) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _num_begun(host) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{host.key} never began its long answers")
        time.sleep(0.1)


class Network:
    """All `hosts` mine and answer chat, and the `validators` among them judge that."""

    def __init__(
        self,
        hosts: Sequence[Host],
        validators: Sequence[Host],
        clock: Callable[[], float],
    ) -> None:
        self.ledger = Ledger()
        self._hosts = hosts
        self._validators = validators
        self._clock = clock
        self._gateway = Gateway(self.ledger)

    def _replay(self, answer: Answer, streamed: bool) -> None:
        validator = next(host for host in self._validators if host != answer.executor)
        self._gateway.replay(answer, validator, streamed)

    def _chat(self, first_seed: int, streamed: bool) -> list[Answer]:
        """Each host answers every kind of request, and each answer is replayed."""

        def exchange(host: Host, request: Body) -> Answer | None:
            if answer := self._gateway.execute(host, request):
                self._replay(answer, not streamed)
            return answer

        form = STREAMED if streamed else {}
        bodies = [chat(first_seed + n, **f | form) for n, f in enumerate(USERS_FIELDS)]
        with ThreadPoolExecutor(len(self._hosts) * len(bodies)) as pool:
            done = [pool.submit(exchange, *job) for job in product(self._hosts, bodies)]
        return [answer for each in done if (answer := each.result())]

    def _mine_in_mid_chat(
        self, node: ApiNode, round_: Round, seconds: float, answers: list[Answer]
    ) -> None:
        gateway, long, has_begun = self._gateway, _long_requests(), Event()

        def keep_replaying(answer: Answer, streamed: bool) -> None:
            while not has_begun.is_set():
                self._replay(answer, streamed)

        def knock() -> None:
            has_begun.set()
            for host, form in product(self._validators, ({}, STREAMED)):
                gateway.execute(host, chat(0, **form))

        longest = sorted(answers, key=lambda answer: -len(answer.positions))[:4]
        num_long = sum(request.get("n", 1) for request in long)
        goals = {host: _num_begun(host) + num_long for host in self._validators}
        gateway.round_is_due = True
        with ThreadPoolExecutor(len(self._validators) * len(long) + 4) as pool:
            chats = [
                pool.submit(gateway.execute, *job)
                for job in product(self._validators, long)
            ]
            try:
                for host, goal in goals.items():
                    _wait_until_begun(host, goal)
                replays = pool.map(keep_replaying, longest, cycle([False, True]))
                node.mine(round_, seconds, knock)
            finally:
                has_begun.set()
        gateway.round_is_due = False
        list(replays)  # Raises their errors.
        for answer in filter(None, (each.result() for each in chats)):
            self._replay(answer, streamed=True)

    def epoch(self, round_: Round, seconds: float) -> None:
        """`seconds` is the length of the window, by the network's clock."""
        # Seeds reach up to 2**63.
        first_seed = 2**63 - 100 * round_.height
        answers = self._chat(first_seed, streamed=False)
        with ApiNode(self.ledger, self._hosts, self._clock) as node:
            self._mine_in_mid_chat(node, round_, seconds, answers)
            node.validate(
                round_, self._validators, lambda: self._chat(round_.height, True)
            )
