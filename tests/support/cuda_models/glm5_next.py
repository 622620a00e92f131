"""GLM-5.3 without FlashMLA, DeepGEMM and TileLang."""

from itertools import pairwise

import torch
import triton.language as tl

from tests.support.cuda_models import twins
from vllm.model_executor.layers import mhc, mla
from vllm.models.glm5next.common import attention, kda
from vllm.models.glm5next.nvidia.ops.third_party.kda import fused_recurrent, kernels
from vllm.platforms.cpu import CpuPlatform
from vllm.third_party.flash_linear_attention.ops import chunk_delta_h
from vllm.v1.attention.backends.mla import xpu_mla_sparse as sparse
from vllm.v1.worker import mamba_utils


class Impl(sparse.XPUMLASparseImpl):
    def do_kv_cache_update(self, latent, rotary, cache, slots, *scales):
        twins.write(cache, slots, latent)

    def forward_mqa(self, q, cache, metadata, layer):
        q = torch.cat(q, -1)
        indices = self.topk_indices_buffer[: len(q), : metadata.max_seq_len]
        tables = metadata.block_table[metadata.req_id_per_token]
        slots = twins.slots_of(indices, tables, cache.shape[1])
        return twins.attend(q, [(cache, slots)], self.scale), None


class Backend(sparse.XPUMLASparseBackend):
    """Of upstream's sparse back ends, this one builds its metadata in plain torch."""

    @staticmethod
    def get_impl_cls():
        return Impl


def _select_every_position(self, hidden, q, positions, rope):
    """As the indexer does up to `index_topk` tokens, which is 2,048."""
    assert positions.max() < self.topk_tokens
    twins.first_indices(positions + 1, self.topk_indices_buffer)


def _recur(q, k, v, gate, beta, states, starts, a_log, bias, lower_bound):
    """The delta rule, token by token. It advances each of `states` in place."""
    out = torch.empty_like(v)
    q, k, v, gate, beta = (x.float() for x in (q, k, v, gate, beta))
    q, k = (x[0] * (x[0].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    gate = a_log.exp().view(-1, 1) * (gate[0] + bias.view(gate.shape[2:]))
    decay = (lower_bound * gate.sigmoid()).exp()
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, end):
            state *= decay[t, :, None]
            error = v[0, t, ..., None] - state @ k[t, ..., None]
            state += beta[0, t, :, None, None] * error * k[t, :, None]
            out[0, t] = (state @ q[t, ..., None])[..., 0]
    return out * q.shape[-1] ** -0.5


def _prefill(*, q, k, v, raw_g, beta, initial_state, cu_seqlens, **gate):
    gate = gate["A_log"], gate["g_bias"], gate["lower_bound"]
    return _recur(q, k, v, raw_g, beta, initial_state, cu_seqlens, *gate), initial_state


def _decode(*, q, k, v, g, beta, initial_state, ssm_state_indices, out, **rest):
    states = [initial_state[index] for index in ssm_state_indices.tolist()]
    gate = rest["a_log"], rest["g_bias"], rest["lower_bound"]
    result = _recur(q, k, v, g, beta.sigmoid(), states, rest["cu_seqlens"], *gate)
    return out.copy_(result), None


def _gather(states, indices, started):
    return torch.where(started.view(-1, 1, 1, 1), states[indices], 0)


def _scatter(states, new, indices):
    states[indices] = new


def _by_position(twin):
    """GLM names each argument of the ops that mix its streams, in the twin's order."""

    def forward(self, *, norm_weight, norm_eps, n_splits=1, tile_n=1, **args):
        return twin(*args.values(), norm_weight=norm_weight, norm_eps=norm_eps)

    return forward


def _suit_the_interpreter():
    """It swaps the functions in `tl`, missing aliases, and loops over plain ints."""
    chunk_delta_h.range = lambda *bounds: map(tl.to_tensor, range(*bounds))
    for module in (kernels, fused_recurrent, chunk_delta_h):
        for name in {"exp", "exp2", "log"} & vars(module).keys():
            setattr(module, name, lambda x, name=name: getattr(tl, name)(x))


def install():
    _suit_the_interpreter()
    CpuPlatform.get_attn_backend_cls = lambda *args, **kwargs: f"{__name__}.Backend"
    attention.Indexer.forward = _select_every_position
    mhc.MHCPreOp.forward_cpu = _by_position(twins.streams_before)
    mhc.MHCFusedPostPreOp.forward_cpu = _by_position(twins.streams_between)
    mhc.MHCPostOp.forward_cpu = mhc.MHCPostOp.forward_native
    # These two assert that their tensors are on a GPU.
    _scatter.register_warmup = kda.scatter_states.register_warmup
    kda.gather_initial_states, kda.scatter_states = _gather, _scatter
    twins.Twinned(mla, "fused_q_kv_rmsnorm", twins.q_kv_norms)
    twins.Twinned(kda, "chunk_kda_with_fused_gate", _prefill)
    twins.Twinned(kda, "fused_recurrent_kda", _decode)
    # It moves states only for accepted draft tokens.
    twins.Twinned(mamba_utils, "postprocess_mamba_fused_kernel", lambda *a, **k: None)
