// The kernels, free of torch's headers. Their twins are in vllm/*/kernels/twins.py.
#pragma once

#include <cstdint>
#include <span>

#include "lanes.h"

namespace poc {

// Elements [begin, end) of normal(seed, length), written from out[offset] onwards.
struct Span {
  int64_t seed, length, begin, end, offset;
};

template <typename Dtype>
void fill_normal(typename Dtype::Stored* out, const Span* spans, int64_t num_spans);

template <typename Dtype>
void reflect(typename Dtype::Stored* out, const typename Dtype::Stored* x,
             const typename Dtype::Stored* v, int64_t num_rows, int64_t width);

// The token that each row of `size` logits samples with the network's noise.
template <typename Dtype>
void draw(std::span<int64_t> out, const typename Dtype::Stored* logits, int64_t stride,
          int64_t size, const int64_t* seeds, const int64_t* steps, const bool* is_greedy);

// A matrix of weights from one checkpoint tensor; see vllm/perturb/kernels/blocks.py.
struct Block {
  int64_t rows, cols, offset, row_stride, col_stride, name, index, index_stride;
  int64_t scale_offset, scale_stride, first_row, row_step, first_col, row_shift, col_shift;
};

// out = base + noise within the blocks. Returns how many elements differ from the base.
template <typename Dtype>
int64_t perturb(typename Dtype::Stored* out, const typename Dtype::Stored* base,
                std::span<const Block> blocks, const float* scales,
                std::span<const int64_t> seeds, const float* sigmas);

// One component of a seed's low-rank noise.
struct SignKey {
  int64_t seed, component;
};

// A row of `count` signs, as +1 and -1, for each key.
void fill_signs(float* out, std::span<const SignKey> keys, int64_t name, int64_t side,
                int64_t index, int64_t count);

// These two are described in vllm/perturb/kernels/signs.py.
struct Segment {
  int64_t name, side, in_at, in_count, in_index, out_at, out_count, out_index;
};
struct Token {
  int64_t seed, scale_bits;
};

// Which member and expert each row of a layer's output belongs to.
struct MemberRows {
  int64_t count, per_token, per_input, y_stride, x_stride, rank, num_experts, num_segments;
  const Segment* segments;
  const Token* tokens;
  const int32_t* experts;  // Null in a dense layer.
  const float* gates;      // Null if every row has weight 1.
};

// y += each row's low-rank noise times its row of x.
template <typename Dtype>
void add_members(typename Dtype::Stored* y, const typename Dtype::Stored* x,
                 const MemberRows& rows);

}  // namespace poc
