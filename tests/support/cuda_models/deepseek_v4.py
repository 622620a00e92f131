"""DeepSeek-V4 without FlashMLA, DeepGEMM, TileLang and the CuTe DSL."""

from functools import partial

import torch

import vllm.models.deepseek_v4 as package
from tests.support.cuda_models import twins
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.models.deepseek_v4 import attention, compressor
from vllm.models.deepseek_v4.cpu.cpu_mla import DeepseekV4CPUSparseBackend
from vllm.models.deepseek_v4.nvidia import model
from vllm.v1.attention.backends.mla import sparse_swa


def _rotate(rope, positions, x, inverse=False):
    heads = x if x.ndim == 3 else x.unsqueeze(1)
    return rope.forward_native(positions, heads, inverse=inverse)[0].view_as(x)


class Attention(attention.DeepseekV4Attention):
    """Fills in what upstream leaves to each platform, over a float32 cache."""

    backend_cls = DeepseekV4CPUSparseBackend
    use_fp8_ds_mla_layout = False

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"aux_stream_list": None})
        self.kv_cache_torch_dtype = self.swa_cache_layer.dtype = torch.float32

    @classmethod
    def get_padded_num_q_heads(cls, num_heads):
        return num_heads

    def _prepare_and_attn(self, *args):
        if get_forward_context().attn_metadata is None:  # A trial step has no cache.
            args[-1].zero_()
        else:
            super()._prepare_and_attn(*args)

    def _fused_qnorm_rope_kv_insert(self, q, kv, positions, metadata):
        window, rotate = (
            self.swa_cache_layer,
            partial(_rotate, self.rotary_emb, positions),
        )
        twins.write(window.kv_cache, metadata[window.prefix].slot_mapping, rotate(kv))
        return rotate(twins.norm(q, None, self.eps))

    def forward_mqa(self, q, kv, positions, output):
        metadata = get_forward_context().attn_metadata
        window = metadata[self.swa_cache_layer.prefix]
        parts = [window.decode_swa_indices, window.prefill_swa_indices]
        slots = torch.cat([part[:, 0] for part in parts if part is not None])
        sources = [(self.swa_cache_layer.kv_cache, slots)]
        if self.compress_ratio > 1:
            indices = self.topk_indices_buffer[: len(q)]
            if self.indexer is None:
                counts = (positions + 1) // self.compress_ratio
                indices = twins.first_indices(counts, torch.empty_like(indices))
            tables = metadata[self.prefix].block_table[window.token_to_req_indices]
            slots = twins.slots_of(indices, tables, self.kv_cache.shape[1])
            sources.append((self.kv_cache, slots))
        output.copy_(twins.attend(q, sources, self.scale, self.attn_sink))

    def _o_proj(self, o, positions):
        o = _rotate(self.rotary_emb, positions, o, inverse=True)
        groups = o.view(len(o), self.n_groups, -1)
        weight = self.wo_a.weight.view(self.n_groups, self.o_lora_rank, -1)
        return self.wo_b(torch.einsum("tgi,goi->tgo", groups, weight).flatten(1))


def _compress(self, states, state_cache, width, positions, rope, metadata, options):
    """Pool each window of saved states that ends in this step into one cache entry."""
    if self.head_dim == 128:  # The indexer's. Up to 2,048 tokens it keeps every entry.
        return
    ratio, size = self.compress_ratio, self.head_dim
    ending = (positions + 1) % ratio == 0
    if not ending.any():
        return
    window = positions[ending, None] + torch.arange(1 - self.coff * ratio, 1)
    tables = states.block_table[states.token_to_req_indices[ending]]
    saved = twins.read(state_cache, twins.slots_of(window, tables, states.block_size))
    if self.overlap:  # The earlier window gives its first halves, this one its second.
        saved = saved.unflatten(-1, (2, 2, size))
        saved = torch.cat([saved[:, :ratio, :, 0], saved[:, ratio:, :, 1]], 1).flatten(
            2
        )
    values, scores = saved.split(size, -1)
    before_start = (window < 0).unsqueeze(-1)
    weights = scores.masked_fill(before_start, -torch.inf).softmax(1)
    entries = self.norm((values.masked_fill(before_start, 0) * weights).sum(1))
    entries = _rotate(rope, positions[ending] + 1 - ratio, entries)
    cache = self._static_forward_context[self.k_cache_prefix].kv_cache
    twins.write(cache, metadata[self.k_cache_prefix].slot_mapping[ending], entries)


def _save_states(*, kv, score, ape, positions, state_cache, slot_mapping, **sizes):
    rows = torch.cat([kv, score + ape[positions % len(ape)]], -1)
    twins.write(state_cache, slot_mapping, rows)


def _select_every_entry(out, positions, COMPRESS_RATIO, **sizes):
    twins.first_indices((positions + 1) // COMPRESS_RATIO, out)


def _window_slots(out, lens, size, *args, num_tokens, token_offset, has_image=False):
    *_, starts, seq_lens, requests, _, block_table, block_size, _ = args
    rows = torch.arange(token_offset, token_offset + num_tokens)
    requests = requests[rows]
    ends = seq_lens[requests] - starts[requests + 1] + rows + 1
    window = (ends.unsqueeze(-1) + torch.arange(-size, 0)).clamp(min=-1)
    out[:num_tokens, 0] = twins.slots_of(window, block_table[requests], block_size)


def _first_streams(x, fn, *mixing, fn_broadcast, **options):
    residual = x.unsqueeze(1).repeat(1, fn.shape[1] // x.shape[1], 1)
    return residual, *twins.streams_before(residual, fn, *mixing, **options)


def _streams_between_in_place(x, residual, *args, **options):
    """As the kernel does, so that a reflection that is kept or shared would show."""
    new, *rest = twins.streams_between(x, residual, *args, **options)
    return residual.copy_(new), *rest


@twins.in_float32
def _join_streams(streams, fn, scale, base, rms_eps, eps):
    mixes = twins.norm(streams.flatten(1), None, rms_eps) @ fn.T
    return (((mixes * scale + base).sigmoid() + eps).unsqueeze(-1) * streams).sum(1)


def _route(*, router_logits, top_k, input_ids, hash_indices_table, **rest):
    scores = torch.nn.functional.softplus(router_logits).sqrt()
    if hash_indices_table is None:
        experts = (scores + rest["e_score_correction_bias"]).topk(top_k).indices
    else:
        experts = hash_indices_table[input_ids].long()
    weights = scores.gather(1, experts)
    weights *= rest["routed_scaling_factor"] / weights.sum(-1, keepdim=True)
    return weights, experts.int()


def install():
    cpu_router._sqrtsoftplus_bias_topk = _route  # Its CPU form needs AVX-512.
    package.DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM
    model._select_dsv4_attn_cls = lambda config: Attention
    model.mhc_pre_broadcast_tilelang = _first_streams
    model.mhc_fused_post_pre_tilelang_reuse_residual = _streams_between_in_place
    model.mhc_pre_tilelang = twins.streams_before
    model.mhc_fused_post_pre_tilelang = twins.streams_between
    model.mhc_post_tilelang = twins.streams_after
    model.hc_head_fused_kernel_tilelang = _join_streams
    compressor.DeepseekCompressor._compress_norm_rope_store = _compress
    sparse_swa.get_mla_metadata = lambda: [None]  # FlashMLA's plan.
    twins.Twinned(attention, "fused_q_kv_rmsnorm", twins.q_kv_norms)
    twins.Twinned(attention, "fill_short_context_topk_indices", _select_every_entry)
    twins.Twinned(compressor, "_SAVE_PARTIAL_STATES_KERNEL", _save_states)
    twins.Twinned(sparse_swa, "_COMPUTE_SWA_INDICES_AND_LENS_KERNEL", _window_slots)
