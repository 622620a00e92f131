"""A running server as the source of an export, which then has nothing to replay."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
import torch
from pydantic import ValidationError
from yarl import URL

from vllm.fork.commands.client import WORK_SECONDS, Client, Refused
from vllm.perturb.ranks import TENSORS_PATH, Listing
from vllm.perturb.weights import wire
from vllm.perturb.weights.pieces import Piece


class RemoteWeights:
    def __init__(self, url: URL, api_key: str | None) -> None:
        self._client = Client(url, api_key, use_proxy=True)
        try:
            self.listing = Listing.model_validate_json(self._call())
        except ValidationError:
            name = self._client.name
            raise ValueError(f"{name} does not answer as this fork does") from None

    def _call(self, body: Any = None) -> bytes:
        try:
            # The server answers only after a switch of its weights has ended.
            return asyncio.run(self._client.fetch(TENSORS_PATH, body, WORK_SECONDS))
        except Refused as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise ValueError(f"{error}; it needs --enable-perturb") from None
            raise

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
            ranks = msgspec.msgpack.decode(self._call(body), type=list[bytes])
            yield from map(wire.decode, ranks)
