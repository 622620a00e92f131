"""The names of upstream that we rely on, though it does not promise them.

After an upgrade, a rename fails here first and names what moved. To pin another name,
add it to a table. The tables read upstream's source and import nothing, so they cover
code that needs a GPU too.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.data import ROOT
from vllm import ModelRegistry
from vllm.poc.engine.refusals import _NORM_IN_THE_HEAD

SITE = Path(find_spec("vllm").origin).parent

# "FILE" or "FILE:CLASS", under upstream's `vllm/`, and the names that it must define.
# In a class that is a method, a field, or an attribute that a method assigns.
# List what we override too: once renamed, our method would silently never run.
DEFINED = {
    "compilation/wrapper.py:TorchCompileWithNoGuardsWrapper": "_allow_aot_compile aot_compile",
    "engine/arg_utils.py:EngineArgs": "_set_default_max_num_seqs_and_batched_tokens_args",
    "entrypoints/openai/chat_completion/protocol.py:ChatCompletionRequest": "_grammar_from_parser",
    "entrypoints/openai/chat_completion/serving.py:OpenAIServingChat": "_create_chat_logprobs _get_top_logprobs _make_parser chat_completion_stream_generator_raw online_renderer parser_cls",
    "entrypoints/openai/completion/serving.py:OpenAIServingCompletion": "_create_completion_logprobs completion_stream_generator request_output_to_completion_response",
    "entrypoints/openai/responses/context.py:HarmonyContext": "finish_reason",
    "entrypoints/openai/responses/context.py:ParsableContext": "finish_reason",
    "entrypoints/openai/responses/context.py:SimpleContext": "_accumulated_logprobs last_output",
    "entrypoints/openai/responses/serving.py:OpenAIServingResponses": "_create_response_logprobs _run_background_request enable_store response_store responses_background_stream_generator responses_full_generator responses_stream_generator",
    "entrypoints/openai/responses/streaming_events.py": "_to_stream_logprobs",
    "entrypoints/generate/base/serving.py:GenerateBaseServing": "_get_decoded_token",
    "entrypoints/scale_out/render/serving.py:ServingRender": "online_renderer",
    "entrypoints/scale_out/token_in_token_out/serving.py:ServingTokens": "_create_text_logprobs _create_tokens_logprobs serve_tokens_full_generator",
    "entrypoints/serve/tokenize/serving.py:ServingTokenization": "online_renderer",
    "entrypoints/serve/engine/serving.py:BaseServing": "_check_model _extract_prompt_len _extract_prompt_text",
    "entrypoints/openai/models/serving.py:OpenAIServingModels": "base_model_paths lora_requests",
    "model_executor/layers/fused_moe/experts/lora_context.py:MoELoRAContext": "aux_stream local_token_lora_mapping original_hidden_states punica_wrapper",
    "model_executor/layers/fused_moe/experts/lora_experts_mixin.py:LoRAExpertsMixin": "_lora_context apply_w13_lora apply_w2_lora set_lora_context",
    "model_executor/layers/fused_moe/prepare_finalize/naive_dp_ep.py:MoEPrepareAndFinalizeNaiveDPEPModular": "set_lora_context",
    "model_executor/layers/fused_moe/routed_experts.py:RoutedExperts": "_ensure_moe_quant_config_init apply_router_weight_on_input",
    "model_executor/layers/linear.py:LinearBase": "requires_unquantized_input",
    "model_executor/kernels/linear/scaled_mm/BlockScaledMMLinearKernel.py:Fp8BlockScaledMMLinearKernel": "_get_layer_params",
    "model_executor/layers/fused_moe/modular_kernel.py:FusedMoEExperts": "_supports_activation _supports_batch_invariance _supports_current_device _supports_no_act_and_mul _supports_parallel_config _supports_quant_scheme",
    "model_executor/layers/fused_moe/runner/moe_runner.py:MoERunner": "_fse_fuse_gate",
    "model_executor/layers/fused_moe/unquantized_fused_moe_method.py": "UnquantizedFusedMoEMethod",
    "model_executor/layers/linear.py": "UnquantizedLinearMethod",
    "model_executor/layers/quantization/base_config.py:QuantizeMethodBase": "uses_meta_device",
    "model_executor/layers/vocab_parallel_embedding.py": "UnquantizedEmbeddingMethod",
    "model_executor/models/interfaces.py:SupportsMultiModal": "_tower_model_names",
    "models/deepseek_v41/nvidia/model.py:DeepseekV41LLMForCausalLM": "token_lookback_depth decoder_replay_layers",
    "models/glm5next/common/model.py:Glm5NextForCausalLM": "specialized_decode",
    "models/qwen4_exp/nvidia/model.py:Qwen4ExpForCausalLM": "get_model_state_cls",
    "parser/abstract_parser.py:DelegatingParser": "_apply_structural_tag adjust_request is_reasoning_end",
    "parser/abstract_parser.py:Parser": "_tool_parser",
    "renderers/online_renderer.py:OnlineRenderer": "preprocess_chat render_chat",
    "sampling_params.py": "_SAMPLING_EPS _exceeds_json_nesting",
    "sampling_params.py:SamplingParams": "_all_stop_token_ids _bad_words_token_ids _stop_token_ids_set _validate_structured_outputs",
    "sampling_params.py:StructuredOutputsParams": "_backend",
    "v1/core/sched/scheduler.py:Scheduler": "_enqueue_waiting_request _free_request _is_blocked_waiting_status _mamba_block_aligned_split _pause_state _preempt_request _request_remaining_blocks _reserve_prefill_lookahead _update_after_schedule get_grammar_bitmask max_num_active_reqs needs_kv_cache_zeroing",
    "v1/core/single_type_kv_cache_manager.py:SingleTypeKVCacheManager": "_record_new_block_ids zeroes_new_blocks",
    # The API server calls these by name, across processes.
    "v1/engine/core.py:EngineCore": "collective_rpc is_inference_ready is_sleeping reset_encoder_cache reset_prefix_cache set_weight_version",
    "v1/engine/core.py:EngineCoreProc": "has_work",
    "v1/engine/async_llm.py:AsyncLLM": "_logger_ref engine_core output_handler output_processor",
    "v1/engine/core_client.py:AsyncMPClient": "call_utility_all_async",
    "v1/engine/core_client.py:MPClient": "engine_ranks_managed utility_results",
    "v1/engine/detokenizer.py:BaseIncrementalDetokenizer": "output_text stop",
    "v1/engine/logprobs.py:LogprobsProcessor": "_append_rows _verify_tokens",
    "v1/engine/output_processor.py:OutputProcessor": "external_req_ids propagate_error request_states",
    "v1/engine/output_processor.py:RequestState": "is_prefilling",
    "v1/request.py:Request": "get_prefix_cache_hit_limit num_nans_in_logits prefix_cache_hit_limit",
    "v1/structured_output/__init__.py:StructuredOutputManager": "_get_backend _create_grammar _get_constraint_bounds _masked_reasoning_ends",
    "v1/structured_output/backend_guidance.py:GuidanceBackend": "disable_additional_properties disable_any_whitespace",
    "v1/structured_output/backend_xgrammar.py:XgrammarBackend": "compiler disable_any_whitespace full_vocab_compiler",
    "v1/worker/cpu/sampler.py:CPUThinkingBudgetState": "cached_scan_pos",
    "v1/worker/gpu/sample/penalties.py:PenaltiesState": "output_bin_counts use_penalty",
    "v1/worker/gpu/sample/thinking_budget.py:ThinkingBudgetState": "cached_scan_pos",
    "v1/worker/gpu/cudagraph_utils.py:CudaGraphManager": "_capture_descs _capture_mem_samples _warmup_for_capture breakable_cg_runner capture capture_stream cudagraph_mode graphs init_breakable_cg_runner run_pw_graph use_breakable_cg",
    "v1/worker/gpu/model_runner.py:GPUModelRunner": "_dummy_run extensible_kv_cache on_target_weights_replaced",
    "v1/worker/gpu/model_states/interface.py:ModelState": "prepare_inputs",
    "v1/worker/gpu_worker.py:Worker": "_kv_cache_reclaimable",
}

# Attributes that a file sets on objects of other classes.
ASSIGNED = {
    "compilation/decorators.py": "_dynamic_arg_dims",
    "entrypoints/generate/api_router.py": "openai_serving_chat",
    "entrypoints/scale_out/factories.py": "serving_render serving_tokens",
    "model_executor/layers/fused_moe/router/custom_routing_router.py": "custom_routing_function",
    "models/deepseek_v4/attention.py": "is_bmm",
}

# Upstream's modules that we recognise by their dotted names.
MODULES = ["model_executor/models/transformers/moe.py"]


@cache
def tree(path):
    return ast.parse(Path(path).read_text())


def assigned(node):
    return {
        each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
    }


def defined(node):
    names = assigned(node) if isinstance(node, ast.ClassDef) else set()
    for statement in node.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.AnnAssign):
            names.add(ast.unparse(statement.target))
        elif isinstance(statement, ast.Assign):
            names.update(map(ast.unparse, statement.targets))
    return names


@pytest.mark.parametrize("place", DEFINED)
def test_upstream_defines(place):
    file, _, name = place.partition(":")
    node = tree(SITE / file)
    if name:
        classes = {c.name: c for c in node.body if isinstance(c, ast.ClassDef)}
        node = classes[name]
    assert set(DEFINED[place].split()) - defined(node) == set()


@pytest.mark.parametrize("file", ASSIGNED)
def test_upstream_assigns(file):
    assert set(ASSIGNED[file].split()) - assigned(tree(SITE / file)) == set()


@pytest.mark.parametrize("file", MODULES)
def test_upstream_has_the_module(file):
    assert (SITE / file).is_file()


def our_files():
    return sorted((ROOT / "vllm").rglob("*.py"))


def test_each_architecture_that_we_name_is_registered():
    named = {
        node.value
        for path in our_files()
        for node in ast.walk(tree(path))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if re.fullmatch(r"\w+For(CausalLM|ConditionalGeneration)", node.value)
    }
    named |= set(_NORM_IN_THE_HEAD)
    assert named - set(ModelRegistry.get_supported_archs()) == set()


# Private names of Python, torch and starlette, and our compiled or vendored modules.
NOT_UPSTREAMS = re.compile(
    r"_(asdict|buffers|exit|fields|is_a\w+|modules|option_string_actions|parameters"
    r"|replace|schema|to_copy|custom_ops|poc_C|ArgumentGroup|SubParsersAction)"
)


def test_no_private_name_is_left_out():
    """A private name that we read and never define must be in a table."""
    used, ours = set(), set()
    for node in (node for path in our_files() for node in ast.walk(tree(path))):
        if isinstance(node, ast.Attribute):
            is_self = isinstance(node.value, ast.Name) and node.value.id == "self"
            is_ours = is_self and isinstance(node.ctx, ast.Store)
            (ours if is_ours else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ClassDef | ast.Module):
            ours |= {name for name in defined(node) if name not in assigned(node)}
    for patch in (ROOT / "patches").glob("*.patch"):
        ours.update(re.findall(r"(?m)^\+    (?:def )?(_\w+)[:(]", patch.read_text()))
    pinned = " ".join([*DEFINED.values(), *ASSIGNED.values()]).split()
    private = {name for name in used - ours if re.fullmatch(r"_[^_]\w*", name)}
    assert {n for n in private - set(pinned) if not NOT_UPSTREAMS.fullmatch(n)} == set()
