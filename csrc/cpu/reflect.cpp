// x - 2(x.v)v per row, with the protocol's roundings and the twin's order of summation.
#include <algorithm>

#include "kernels.h"

namespace poc {
namespace {

constexpr int64_t kSumWidth = 256;  // SUM_WIDTH of the twin.
constexpr int64_t kMinElementsForThreads = 1 << 15;

// The dot product, in every lane.
template <typename Dtype>
__m256 dot(const typename Dtype::Stored* x, const typename Dtype::Stored* v, int64_t width) {
  constexpr int64_t kSums = kSumWidth / kLanes;
  __m256 sums[kSums] = {};
  const int64_t whole = width - width % kLanes;
  for (int64_t start = 0; start < whole; start += kSumWidth) {
    const int64_t count = std::min(kSums, (whole - start) / kLanes);
    for (int64_t s = 0, i = start; s < count; ++s, i += kLanes) {
      sums[s] += Dtype::round(Dtype::load(x + i) * Dtype::load(v + i));
    }
  }
  if (const int64_t rest = width - whole) {
    sums[whole / kLanes % kSums] +=
        Dtype::round(load_first<Dtype>(x + whole, rest) * load_first<Dtype>(v + whole, rest));
  }
  for (int64_t half = kSums / 2; half; half /= 2) {
    for (int64_t s = 0; s < half; ++s) sums[s] += sums[half + s];
  }
  const __m256 s = sums[0];
  return _mm256_set1_ps(((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])));
}

}  // namespace

template <typename Dtype>
void reflect(typename Dtype::Stored* out, const typename Dtype::Stored* x,
             const typename Dtype::Stored* v, int64_t num_rows, int64_t width) {
  const int64_t whole = width - width % kLanes;
#pragma omp parallel for if (num_rows * width >= kMinElementsForThreads)
  for (int64_t row = 0; row < num_rows; ++row) {
    const auto* from = x + row * width;
    auto* to = out + row * width;
    const __m256 twice = Dtype::round(2.0f * Dtype::round(dot<Dtype>(from, v, width)));
    for (int64_t i = 0; i < whole; i += kLanes) {
      Dtype::store(to + i, Dtype::load(from + i) - Dtype::round(twice * Dtype::load(v + i)));
    }
    if (const int64_t rest = width - whole) {
      const __m256 along = Dtype::round(twice * load_first<Dtype>(v + whole, rest));
      store_lanes<Dtype>(to + whole, load_first<Dtype>(from + whole, rest) - along, 0, rest);
    }
  }
}

template void reflect<Float32>(float*, const float*, const float*, int64_t, int64_t);
template void reflect<Float16>(uint16_t*, const uint16_t*, const uint16_t*, int64_t, int64_t);
template void reflect<BFloat16>(uint16_t*, const uint16_t*, const uint16_t*, int64_t, int64_t);

}  // namespace poc
