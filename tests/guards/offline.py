"""Run by test_offline.py: an `LLM` of the wide model, with strict seeds."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.guards import adapters, poison
from vllm import LLM, SamplingParams, envs
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

PROMPT = [5, 17, 99]
HEALTHY = SamplingParams(temperature=0.8, seed=7, max_tokens=6, ignore_eos=True)


def tokens(llm, **fields):
    [result] = llm.generate([PROMPT], SamplingParams(max_tokens=2, **fields))
    return [list(output.token_ids) for output in result.outputs]


def add_unchecked(engine, name, **fields):
    """Past the front end's guards, as another front end might send it."""
    request = engine.input_processor.process_inputs(
        name, tokens_input(PROMPT), SamplingParams(), ("generate",)
    )
    for field, value in fields.items():
        setattr(request.sampling_params, field, value)
    engine.add_request(name, request, request.params)


def reload_adapter(llm, model):
    def answer(adapter):
        [result] = llm.generate([list(range(5, 45))], HEALTHY, lora_request=adapter)
        return result.outputs[0].token_ids, result.num_cached_tokens

    with TemporaryDirectory() as folder, TemporaryDirectory() as other:
        adapter = LoRARequest("policy", 1, adapters.save(model, folder, seed=1))
        old, _ = answer(adapter)
        assert answer(adapter) == (old, 32)
        new, _ = answer(LoRARequest("other", 2, adapters.save(model, other, seed=2)))
        assert new != old
        adapters.save(model, folder, seed=2)
        llm.llm_engine.add_lora(LoRARequest("policy", 1, folder, load_inplace=True))
        assert [answer(adapter), answer(adapter)] == [(new, 0), (new, 32)]


def main(model):
    has_adapters = envs.VLLM_ENABLE_V1_MULTIPROCESSING  # Not under the interpreter.
    llm = LLM(
        model,
        enable_lora=has_adapters,
        block_size=32,
        strict_seeds=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=64,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=32 << 20,
    )
    engine = llm.llm_engine
    [alone] = llm.generate([PROMPT], HEALTHY)

    engine.add_request("healthy", tokens_input(PROMPT), HEALTHY)
    for name, case in poison.REFUSED_BY_A_WIDE_MODEL.items():
        fields = {k: case.body.get(k) for k in ("logit_bias", "stop_token_ids")}
        with pytest.raises(ValueError, match=case.blames):
            engine.add_request(name, tokens_input(PROMPT), SamplingParams(**fields))
    stuck = SamplingParams(allowed_token_ids=[poison.A], bad_words=["aa"])
    engine.add_request("stuck", tokens_input(PROMPT), stuck)
    failing = {"stuck"}
    if envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        add_unchecked(engine, "mistyped", top_k=1.5)
        add_unchecked(engine, "eos2", stop_token_ids=list(range(129)))
        add_unchecked(engine, "overflowing", seed=2**63)
        failing |= {"mistyped", "eos2", "overflowing"}
    last = {}
    while engine.has_unfinished_requests():
        last |= {result.request_id: result.outputs[0] for result in engine.step()}
    assert last.pop("healthy").token_ids == alone.outputs[0].token_ids
    assert {name: out.finish_reason for name, out in last.items()} == dict.fromkeys(
        failing, "error"
    )
    assert last["stuck"].token_ids == [poison.A]
    assert "No token satisfies" in last["stuck"].stop_reason

    assert tokens(llm, allowed_token_ids=[3]) == [[3]]  # The second end-of-sequence id.
    wrong, right = (
        result.outputs[0]
        for result in llm.generate(
            [PROMPT] * 2,
            [
                SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
                for schema in ({"const": 1, "not": {"const": 1}}, {"const": 1})
            ],
        )
    )
    assert (wrong.finish_reason, right.finish_reason) == ("error", "stop")
    assert "breaks the keyword not" in wrong.stop_reason
    if has_adapters:
        reload_adapter(llm, Path(model))

    with pytest.raises(ValueError, match="--strict-seeds"):
        tokens(llm, seed=2**32)
    assert tokens(llm, seed=2**32 - 1, n=2)[1:] == tokens(llm, seed=0)


if __name__ == "__main__":
    main(sys.argv[1])
