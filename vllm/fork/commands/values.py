"""Parsers of single arguments, for argparse.

vLLM's `FlexibleArgumentParser` does not suit the commands. It logs a repeated flag to
stdout, hides the flags from `--help`, and rewrites a value such as `'--flag 0.5'`.
"""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress

from yarl import URL

MAX_INT = 2**31 - 1


def number(kind: type, low: float, high: float, wanted: str) -> Callable[[str], float]:
    """The parser of an argument from `low` to `high`."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= (value := kind(text)) <= high:
                return value
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


count = number(int, 1, MAX_INT, f"a whole number from 1 to {MAX_INT}")
index = number(int, 0, MAX_INT, f"a whole number from 0 to {MAX_INT}")
seconds = number(float, 0.001, MAX_INT, "a number of seconds above 0")
distance = number(float, 0, MAX_INT, "a number from 0")
probability = number(float, 0, 1, "a number from 0 to 1")
risk = number(float, math.ulp(0), 0.5, "a number above 0, up to 0.5")


def http_url(text: str) -> URL:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ArgumentTypeError("must be an http or https URL with a host")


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


def api_key(text: str) -> str:
    if not text.isprintable():
        raise ArgumentTypeError("holds a line break or another control character")
    return text
