"""Keep a beam search on one set of weights.

It makes new engine requests for each token, so a switch could otherwise come between
two of them, and the answer would be neither model's.
"""

from collections.abc import AsyncIterator, Callable
from functools import wraps
from typing import Any

from vllm.fork.access import Access

Search = Callable[..., AsyncIterator[Any]]


def on_same_weights(search: Search) -> Search:
    @wraps(search)
    async def whole(self: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        # It yields only at its end. A slow reader must not hold a switch up.
        async with Access.of(self.engine_client).together():
            outputs = [output async for output in search(self, *args, **options)]
        for output in outputs:
            yield output

    return whole
