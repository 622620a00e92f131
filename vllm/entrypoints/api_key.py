"""Whether a request may pass, on a server that has an API key."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import Scope

from vllm.fork.paths import needs_key
from vllm.fork.registry import FEATURES


def x_api_key_as_bearer(scope: Scope) -> Headers:
    """An enabled feature's key header, such as X-API-Key, as a bearer token."""
    for feature in FEATURES:
        key = feature.key_header and Headers(scope=scope).get(feature.key_header)
        if key and feature.is_on(scope["app"].state.args):
            return Headers({"Authorization": f"Bearer {key}"})
    return Headers()


def is_refused(
    scope: Scope, path: str, headers: Headers, verify: Callable[[Headers], bool]
) -> bool:
    return needs_key(path) and not (
        verify(headers) or verify(x_api_key_as_bearer(scope))
    )
