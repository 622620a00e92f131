"""`/invocations` serves the `model` that its body names, as its other routes do."""

from typing import Any

from starlette.datastructures import Headers

ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


def name_adapter(body: dict[str, Any], headers: Headers) -> None:
    """SageMaker names an adapter in a header, which then goes before the body."""
    if adapter := headers.get(ADAPTER_HEADER):
        body["model"] = adapter
