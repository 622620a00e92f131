"""One engine, over HTTP."""

from typing import Any

import requests

from vllm.parity.compare import Answer
from vllm.parity.errors import ParityError
from vllm.parity.prompts import Prompt

NUM_LOGPROBS = 5
_CONNECT_SECONDS = 10


def is_fork(version: str) -> bool:
    return "+poc." in version


class Engine:
    def __init__(
        self, name: str, url: str, api_key: str | None, timeout: float, is_ours: bool
    ) -> None:
        """`is_ours`: we started it, on loopback, so no proxy may come between."""
        self.name = name
        self._url = url.rstrip("/").removesuffix("/v1")
        self._timeout = _CONNECT_SECONDS, timeout
        self._session = requests.Session()
        self._session.trust_env = not is_ours
        # A server closes idle connections, and a POST on one would be lost.
        self._session.headers["Connection"] = "close"
        if api_key:
            self._session.headers["Authorization"] = f"Bearer {api_key}"
        self.version = self.model = ""
        self.max_model_len = 0

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """GET, or POST if there is a body."""
        method = "GET" if body is None else "POST"
        try:
            reply = self._session.request(
                method, self._url + path, json=body, timeout=self._timeout
            )
            if reply.ok:
                return reply.json()
        except requests.RequestException as error:
            raise ParityError(f"the {self.name} failed on {path}: {error}") from None
        raise ParityError(
            f"the {self.name} answered {path} with {reply.status_code}: "
            f"{reply.text[:500]}"
        )

    def identify(self, model: str) -> None:
        """Learn the version, and the name under which `model` is served."""
        try:
            self.version = str(self.call("/version")["version"])
            cards = self.call("/v1/models")["data"]
            for card in cards:
                if model in (card["id"], card["root"]):
                    self.model, self.max_model_len = card["id"], card["max_model_len"]
                    return
        except (LookupError, TypeError):
            raise ParityError(f"the {self.name} does not answer as vLLM does") from None
        served = ", ".join(card["id"] for card in cards)
        raise ParityError(f"the {self.name} serves {served}, not {model}")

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
        )
        try:
            [choice] = reply["choices"]
            logprobs = [
                {int(key.removeprefix("token_id:")): x for key, x in top.items()}
                for top in choice["logprobs"]["top_logprobs"]
            ]
            return Answer(choice["prompt_token_ids"], choice["token_ids"], logprobs)
        except (LookupError, TypeError, ValueError):
            raise ParityError(
                f"the {self.name} gave no token ids or logprobs"
            ) from None
