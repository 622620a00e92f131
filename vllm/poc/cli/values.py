"""Parsers of single arguments."""

import math
import re
from argparse import ArgumentTypeError
from contextlib import suppress

from yarl import URL

from vllm.fork.commands import MAX_INT, api_key, count, http_url, number, seconds

__all__ = ["MAX_INT", "api_key", "count", "http_url", "number", "seconds"]

index = number(int, 0, MAX_INT, f"a whole number from 0 to {MAX_INT}")
distance = number(float, 0, MAX_INT, "a number from 0")
probability = number(float, 0, 1, "a number from 0 to 1")
risk = number(float, math.ulp(0), 0.5, "a number above 0, up to 0.5")


def server_url(text: str) -> URL:
    """vLLM's other commands take a URL that ends in /v1, so that is accepted too."""
    url = http_url(text)
    path = re.sub(r"(/api/v1(/inference)?/pow|/v1)?/*$", "", url.raw_path, count=1)
    return url.with_path(path, encoded=True)


def address(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(f"http://{text}")).host and url.path == "/":
            return url
    raise ArgumentTypeError(f"must be HOST or HOST:PORT, not {text!r}")
