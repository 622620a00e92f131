"""One engine, over HTTP."""

import asyncio
from typing import Any

from vllm.fork.commands.client import Client, Reply
from vllm.fork.commands.report import CommandError
from vllm.parity.compare import Answer
from vllm.parity.prompts import Prompt

NUM_LOGPROBS = 5


def is_fork(version: str) -> bool:
    return "+poc." in version


class Engine:
    def __init__(self, client: Client, timeout: float) -> None:
        self.name = client.name
        self._client = client
        self._timeout = timeout
        self.version = self.model = ""
        self.max_model_len = 0

    def call(self, path: str, body: Any = None, *, needs: str) -> Reply:
        return asyncio.run(
            self._client.call(path, body, needs=needs, seconds=self._timeout)
        )

    def identify(self, model: str) -> None:
        """Learn the version, and the name under which `model` is served."""
        try:
            self.version = str(self.call("/version", needs="version")["version"])
            cards = self.call("/v1/models", needs="data")["data"]
            for card in cards:
                if model in (card["id"], card["root"]):
                    self.model, self.max_model_len = card["id"], card["max_model_len"]
                    return
        except (LookupError, TypeError):
            raise CommandError(f"{self.name} does not answer as vLLM does") from None
        served = ", ".join(card["id"] for card in cards)
        raise CommandError(f"{self.name} serves {served}, not {model}")

    def decode(self, prompt: Prompt, max_tokens: int, cache_salt: str) -> Answer:
        reply = self.call(
            "/v1/completions",
            {
                "model": self.model,
                "prompt": prompt,
                "max_tokens": max_tokens,
                "ignore_eos": True,
                "temperature": 0,
                # If they were left out, these would follow each server's defaults.
                "repetition_penalty": 1,
                "presence_penalty": 0,
                "frequency_penalty": 0,
                "logprobs": NUM_LOGPROBS,
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
                "cache_salt": cache_salt,
            },
            needs="choices",
        )
        try:
            [choice] = reply["choices"]
            logprobs = [
                {int(key.removeprefix("token_id:")): x for key, x in top.items()}
                for top in choice["logprobs"]["top_logprobs"]
            ]
            return Answer(choice["prompt_token_ids"], choice["token_ids"], logprobs)
        except (LookupError, TypeError, ValueError):
            raise CommandError(f"{self.name} gave no token ids or logprobs") from None
