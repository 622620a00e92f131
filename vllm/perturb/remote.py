"""A running server as the source of an export, which then has nothing to replay."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import requests
import torch
from pydantic import BaseModel, ValidationError
from yarl import URL

from vllm.perturb.ranks import Coverage
from vllm.perturb.state import Recipe
from vllm.perturb.weights import wire
from vllm.perturb.weights.pieces import Piece

PATH = "/perturbation/tensors"
_TIMEOUT_SECONDS = 10, 3600  # To connect, and to wait out a switch.


class Listing(BaseModel):
    """What a server holds, at one moment."""

    weight_version: str
    recipe: Recipe
    coverage: Coverage


class RemoteWeights:
    def __init__(self, url: URL, api_key: str | None) -> None:
        self._url = str(url).rstrip("/").removesuffix("/v1") + PATH
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self.listing = Listing.model_validate_json(self._call("GET"))
        except ValidationError:
            raise ValueError(f"{self._url} does not answer as this fork does") from None

    def _call(self, method: str, body: Any = None) -> bytes:
        reply = requests.request(
            method,
            self._url,
            json=body,
            headers=self._headers,
            timeout=_TIMEOUT_SECONDS,
        )
        if not reply.ok:
            hint = {401: "check --api-key", 404: "it needs --enable-perturb"}
            cause = hint.get(reply.status_code, reply.text[:500])
            raise ValueError(f"{self._url} answered {reply.status_code}: {cause}")
        return reply.content

    def read(
        self, names: Sequence[str], sizes: Mapping[str, int]
    ) -> Iterator[list[tuple[Piece, torch.Tensor]]]:
        """The ranks' pieces of these tensors. It fails if the weights have moved."""
        batches: list[list[str]] = []
        room = 0
        for name in names:
            if name not in self.listing.coverage.touched:
                continue
            if sizes[name] > room:
                batches.append([])
                room = wire.MAX_ELEMENTS
            batches[-1].append(name)
            room -= sizes[name]
        for batch in batches:
            body = {"names": batch, "if_version": self.listing.weight_version}
            ranks = msgspec.msgpack.decode(self._call("POST", body), type=list[bytes])
            yield from map(wire.decode, ranks)
