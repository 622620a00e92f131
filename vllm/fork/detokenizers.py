"""The detokenizer that upstream would give a request, for use outside the engine."""

from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


def following(
    prompt_ids: list[int] | None,
    params: SamplingParams,
    tokenizer: TokenizerLike | None,
) -> Any:
    request: Any = SimpleNamespace(
        request_id="",
        prompt_token_ids=prompt_ids,
        prompt_embeds=None,
        sampling_params=params,
    )
    return IncrementalDetokenizer.from_new_request(tokenizer, request)
