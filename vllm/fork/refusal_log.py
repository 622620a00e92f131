"""Log a refused request in one line, and not as a fault of the server.

A stream's status has left before the engine is asked, so a refusal, as at the start of
a round, reaches upstream's catch-all. That logs an error with its traceback.
"""

import logging

from vllm.entrypoints.serve import exception_handling
from vllm.exceptions import GracefulHTTPError, VLLMClientError


def _shorten(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    # Upstream's handlers of whole replies log only under --log-error-stack.
    is_asked_for = record.name.startswith(exception_handling.__name__)
    if isinstance(error, GracefulHTTPError | VLLMClientError) and not is_asked_for:
        record.levelno, record.levelname = logging.WARNING, "WARNING"
        record.msg, record.args = "A request was refused: %.500r", (str(error),)
        record.exc_info = record.exc_text = None
    return True


def install() -> None:
    # On the handlers, since a logger's filters do not see the loggers under it.
    for handler in logging.getLogger("vllm").handlers or logging.getLogger().handlers:
        handler.addFilter(_shorten)
