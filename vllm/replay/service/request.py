"""A chat request that names its logprobs' mode, and may force its tokens.

A replay keeps the executor's sampling settings and stop conditions, so an honest
answer comes back as it was, and one that runs past a stop comes back shorter.
"""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import PrivateAttr

from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.fork.conventions import conventions
from vllm.renderers import TokenizeParams
from vllm.replay.service import claim, deltas, stepping
from vllm.replay.service.audit import Audit, refusal
from vllm.sampling_params import SamplingParams

# The fewest that the network compares.
_TOP_LOGPROBS = 5


class AuditedRequest(ChatCompletionRequest):
    # Untyped, so that a flaw in a part that is not used refuses nothing.
    enforced_tokens: Any = None
    enforced_str: Any = None
    logprobs_mode: Any = None
    replay_mode: Any = None
    audit: Any = None

    # The JSON text of `enforced_tokens`, if the route took it out of the body.
    _unread: Any = PrivateAttr(default=None)
    _trace: list[int] = PrivateAttr(default_factory=list)
    # The part of the trace that must fit: all but an EOS of our own.
    _num_claimed: int = PrivateAttr(default=0)
    _audit: Audit | None = PrivateAttr(default=None)
    _engine: VllmConfig | None = PrivateAttr(default=None)
    _num_perturbations: int = PrivateAttr(default=0)
    # Kept if the replay runs in one pass.
    _one_pass: SamplingParams | None = PrivateAttr(default=None)

    @classmethod
    def from_chat(cls, chat: ChatCompletionRequest) -> "AuditedRequest":
        request = cls.model_construct(set(chat.model_fields_set), **dict(chat))
        request._grammar_from_parser = chat._grammar_from_parser
        if request.logprobs_mode not in (None, *get_args(claim.Mode)):
            raise VLLMValidationError(
                "logprobs_mode must be 'raw_logprobs' or 'processed_logprobs'.",
                parameter="logprobs_mode",
            )
        return request

    def take_claim(self, scope: Mapping[str, Any]) -> None:
        self._unread = scope.get(claim.UNREAD)

    @property
    def claimed(self) -> Any:
        return self.enforced_tokens if self._unread is None else self._unread

    def refuse_unserved(self, server_mode: str) -> None:
        """Refuse what only a replay, or only the sampler, could honour."""
        if self.is_replay or not conventions().refuses_unread_fields:
            return
        if self.audit is not None and self.audit is not False:
            raise refusal("the answer must come as enforced_tokens")
        if self.use_beam_search and self.logprobs_mode not in (None, server_mode):
            raise VLLMValidationError(
                f"Beam search gives only the server's --logprobs-mode, {server_mode}.",
                parameter="logprobs_mode",
            )

    async def guess_mode(self) -> None:
        """The network's replays name no mode, so its validators guess it."""
        if self.logprobs_mode is None and conventions().guesses_logprobs_mode:
            self.logprobs_mode = await claim.guess_mode(self.claimed)

    @property
    def mode(self) -> claim.Mode:
        return self.logprobs_mode or "processed_logprobs"

    @property
    def wants_audit(self) -> bool:
        return self.is_replay and self.audit is not None and self.audit is not False

    @property
    def is_replay(self) -> bool:
        return self.enforced_tokens is not None or self.enforced_str is not None

    def reveal(self, max_logprobs: int) -> None:
        """A 200 without logprobs would convict the executor."""
        self.logprobs = self.return_token_ids = True
        if not self.top_logprobs:
            most = _TOP_LOGPROBS if max_logprobs < 0 else max_logprobs
            self.top_logprobs = min(_TOP_LOGPROBS, most)

    def tokenize_params(self, model_config: ModelConfig) -> TokenizeParams:
        """The executor's, so call it before `force`. Its context may be longer."""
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

    def run_on(self, engine: VllmConfig, num_claimed: int) -> None:
        """Call it before `force`, which drops the executor's seed."""
        self._engine = engine
        if self.replay_mode not in (None, "one-pass", "stepwise"):
            raise VLLMValidationError(
                "replay_mode must be 'one-pass' or 'stepwise'.", parameter="replay_mode"
            )
        if self.wants_audit:
            if self.enforced_tokens is None or self.enforced_str:
                # Text may tokenise differently from how it was sampled.
                raise refusal("the answer must come as enforced_tokens")
            architecture = engine.model_config.architecture
            self._audit = Audit.asked_by(
                self.audit, architecture, self.seed, num_claimed
            )

    def force(
        self, token_ids: list[int], eos_token_id: int | None, max_model_len: int
    ) -> None:
        self._trace = list(token_ids)
        if eos_token_id is not None and token_ids[-1:] != [eos_token_id]:
            self._trace.append(eos_token_id)
        if not self._trace:
            raise claim.CannotRunHere("There is no token to enforce")

        limit = self.max_completion_tokens
        if limit is None:
            limit = self.max_tokens
        if limit is None:
            limit = len(self._trace)
        self._num_claimed = min(len(token_ids), limit)
        self.max_completion_tokens = min(len(self._trace), limit, max_model_len)

        # Nothing is sampled, so these could only get the replay refused or ignored.
        self.seed = None
        if self.use_beam_search:
            self.use_beam_search, self.n = False, 1

    def fit(self, num_prompt_tokens: int, max_model_len: int) -> None:
        """A cut replay would read as a vote on the executor, so refuse instead."""
        room = max_model_len - num_prompt_tokens
        if room < 1:
            return  # The prompt's fault, which upstream reports.
        if self._num_claimed > room:
            raise claim.CannotRunHere(
                f"{num_prompt_tokens} prompt tokens and {self._num_claimed} enforced "
                f"tokens exceed the context of {max_model_len}"
            )
        assert self.max_completion_tokens is not None
        self.max_completion_tokens = min(self.max_completion_tokens, room)
        # Still masks the stop tokens at every step that runs.
        self.min_tokens = min(self.min_tokens, self.max_completion_tokens)

    def to_sampling_params(
        self, max_tokens: int, default_sampling_params: dict
    ) -> SamplingParams:
        if self._trace and max_tokens > 0:
            # Not this server's cap on answers, which the executor did not have.
            assert self.max_completion_tokens is not None
            max_tokens = self.max_completion_tokens
        params = super().to_sampling_params(max_tokens, default_sampling_params)
        params._logprobs_mode = self.mode
        if self._trace:
            params.trace_decode_token_ids = self._trace[:max_tokens]
            params._is_replay = True
            if self._engine is not None:
                self._choose_mode(params, self._engine)
        return params if self._one_pass is None else deltas.without_text(params)

    def _choose_mode(self, params: SamplingParams, engine: VllmConfig) -> None:
        obstacle = stepping.obstacle(engine, params)
        # An audit needs one pass, so it goes before the server's flag.
        default = "one-pass" if self._audit else engine.features.replay_mode
        if (self.replay_mode or default) == "stepwise":
            obstacle = 'replay_mode "stepwise"'
        if obstacle is None:
            params._in_one_pass, self._one_pass = True, params
        if self._audit is not None:
            if obstacle is not None:
                raise refusal(f"an audit takes one pass, which {obstacle} prevents")
            self._audit.request_gaps(params)
