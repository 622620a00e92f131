"""The detokenizer that upstream would give a request, for use outside the engine."""

from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


def following(
    prompt_ids: list[int] | None,
    params: SamplingParams,
    tokenizer: TokenizerLike | None,
) -> Any:
    request = EngineCoreRequest(
        request_id="",
        prompt_token_ids=prompt_ids,
        mm_features=None,
        sampling_params=params,
        pooling_params=None,
        arrival_time=0.0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )
    return IncrementalDetokenizer.from_new_request(tokenizer, request)
