"""A key that a route does not define changes nothing.

Upstream keeps such keys on the parsed request, and code that serves several routes
reads them there: `media_io_kwargs` would get a completion refused, for example. So they
are dropped as the request is parsed.
"""

from pydantic import BaseModel

from vllm.utils import random_uuid

MARK = f"_{random_uuid()}_"
"""The prefix of keys that the server itself adds to a body. No client can guess it."""
CLAIM_FIELDS = ("enforced_tokens", "enforced_str")
"""Either makes a chat request a replay."""
REPLAY_FIELDS = (*CLAIM_FIELDS, "logprobs_mode", "replay_mode", "audit")
"""What this fork adds to a chat request."""


def drop(parsed: BaseModel) -> None:
    name, extra = type(parsed).__name__, parsed.model_extra
    # A batch hands its keys on to a chat request for each conversation.
    if not extra or not name.endswith("Request") or name.startswith("BatchChat"):
        return
    ours = REPLAY_FIELDS if name == "ChatCompletionRequest" else ()
    for key in [key for key in extra if key not in ours and not key.startswith(MARK)]:
        del extra[key]
        parsed.model_fields_set.discard(key)
