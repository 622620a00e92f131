"""The API key as the Tinker SDK sends it."""

from starlette.datastructures import Headers
from starlette.types import Scope


def x_api_key_as_bearer(scope: Scope) -> Headers:
    """Headers for upstream's check. They hold no key without --enable-tinker."""
    key = Headers(scope=scope).get("X-API-Key")
    if key and getattr(scope["app"].state.args, "enable_tinker", False):
        return Headers({"Authorization": f"Bearer {key}"})
    return Headers()
