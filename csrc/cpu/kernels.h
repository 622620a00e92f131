// The kernels, free of torch's headers. Their twins are in vllm/poc/kernels/twins.py.
#pragma once

#include <cstdint>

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

}  // namespace poc
