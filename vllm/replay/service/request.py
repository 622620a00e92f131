"""The fields that `--enable-replay` adds to a chat request."""

from typing import Any, get_args

from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.fork.conventions import conventions
from vllm.fork.unknown_keys import CLAIM_FIELDS
from vllm.renderers import TokenizeParams
from vllm.replay.service.audit import is_asked, refusal
from vllm.v1.replay import Mode

DEFAULT_MODE: Mode = "processed_logprobs"
# The fewest that the network compares.
_TOP_LOGPROBS = 5


def _added(chat: ChatCompletionRequest, name: str) -> Any:
    return getattr(chat, name, None)


def is_replay(chat: ChatCompletionRequest) -> bool:
    return any(_added(chat, name) is not None for name in CLAIM_FIELDS)


def named_mode(chat: ChatCompletionRequest) -> Mode | None:
    if (mode := _added(chat, "logprobs_mode")) not in (None, *get_args(Mode)):
        raise VLLMValidationError(
            "logprobs_mode must be 'raw_logprobs' or 'processed_logprobs'.",
            parameter="logprobs_mode",
        )
    return mode


def check_ordinary(chat: ChatCompletionRequest, server_mode: str) -> None:
    """Refuse what only a replay, or only the sampler, could honour."""
    mode = named_mode(chat)
    if not conventions().refuses_unread_fields:
        return
    if is_asked(_added(chat, "audit")):
        raise refusal("the answer must come as enforced_tokens")
    if chat.use_beam_search and mode not in (None, server_mode):
        raise VLLMValidationError(
            f"Beam search gives only the server's --logprobs-mode, {server_mode}.",
            parameter="logprobs_mode",
        )


class ReplayRequest(ChatCompletionRequest):
    """The executor's request, with its answer."""

    # Untyped, so that a flaw in a part that is not used refuses nothing.
    enforced_tokens: Any = None
    enforced_str: Any = None
    logprobs_mode: Any = None
    replay_mode: Any = None
    audit: Any = None

    @classmethod
    def of(cls, chat: ChatCompletionRequest, unread: Any, max_logprobs: int) -> Any:
        """`unread` is the claim's JSON text, if the route took it out of the body."""
        named_mode(chat)
        most = _TOP_LOGPROBS if max_logprobs < 0 else max_logprobs
        # A 200 without logprobs would convict the executor.
        fields = dict(chat) | {"logprobs": True, "return_token_ids": True}
        fields["top_logprobs"] = chat.top_logprobs or min(_TOP_LOGPROBS, most)
        if chat.use_beam_search:  # Nothing is sampled.
            fields |= {"use_beam_search": False, "n": 1}
        if unread is not None:
            fields["enforced_tokens"] = unread
        return cls.model_construct(set(chat.model_fields_set), **fields)

    @property
    def limit(self) -> int | None:
        """On the answer's tokens. Upstream refuses 0."""
        given = self.max_completion_tokens, vars(self)["max_tokens"]  # Else it warns.
        return next((max(limit, 0) for limit in given if limit is not None), None)

    def tokenize_params(self, model_config: ModelConfig) -> TokenizeParams:
        """The executor's, whose context may be longer."""
        context = model_config.max_model_len
        limits = {
            field: min(limit, context)
            for field in (
                "max_tokens",
                "max_completion_tokens",
                "truncate_prompt_tokens",
            )
            if (limit := vars(self)[field]) is not None
        }
        return self.model_copy(update=limits).build_tok_params(model_config)
