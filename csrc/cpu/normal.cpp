// The protocol's generator: hash, Box-Muller and the cast, in one pass.
#include <algorithm>
#include <numbers>
#include <vector>

#include "kernels.h"

// From the copy of SLEEF that torch exports; both are within one ulp.
extern "C" {
struct SinCos {
  __m256 sin, cos;
};
__m256 Sleef_logf8_u10(__m256);
SinCos Sleef_sincosf8_u10(__m256);
}

namespace poc {
namespace {

using U32 = uint32_t __attribute__((vector_size(32)));

constexpr int64_t kPairsPerTask = 4096;

U32 rotate_left(U32 x, int bits) { return x << bits | x >> (32 - bits); }

// mix(i, seed) / 2^32 for the eight indices from `first`.
__m256 uniform(uint32_t first, uint32_t seed) {
  U32 h = first + U32{0, 1, 2, 3, 4, 5, 6, 7};
  h = rotate_left(h * 0xCC9E2D51u, 15) * 0x1B873593u;
  h = rotate_left(h ^ seed, 13) * 5u + 0xE6546B64u;
  h = (h ^ h >> 16) * 0x85EBCA6Bu;
  h = (h ^ h >> 13) * 0xC2B2AE35u;
  h ^= h >> 16;
  // AVX2 converts only signed integers. Both halves are exact, so the sum rounds once.
  const __m256 high = _mm256_cvtepi32_ps(__m256i(h >> 16));
  const __m256 low = _mm256_cvtepi32_ps(__m256i(h & 0xFFFFu));
  return (high * 65536.0f + low) * 0x1p-32f;
}

// Stores those of the eight elements from `first` that lie in the span and below `limit`.
template <typename Dtype>
void emit(typename Dtype::Stored* out, const Span& span, int64_t first, int64_t limit,
          __m256 values) {
  const int64_t begin = std::max(first, span.begin);
  const int64_t end = std::min({first + kLanes, span.end, limit});
  if (end <= begin) return;
  auto* to = out + span.offset + (begin - span.begin);
  if (end - begin == kLanes) {
    Dtype::store(to, values);
  } else {
    store_lanes<Dtype>(to, values, begin - first, end - first);
  }
}

struct Task {
  const Span* span;
  int64_t first_pair, end_pair;
};

// Pair j gives elements j and num_pairs + j, so a chunk may need few of the pairs.
std::vector<Task> plan(const Span* spans, int64_t num_spans) {
  std::vector<Task> tasks;
  for (const Span* span = spans; span != spans + num_spans; ++span) {
    const int64_t num_pairs = (span->length + 1) / 2;
    const auto wanted = [span](int64_t from, int64_t to) {
      return from < span->end && span->begin < to;
    };
    for (int64_t first = 0; first < num_pairs; first += kPairsPerTask) {
      const int64_t end = std::min(first + kPairsPerTask, num_pairs);
      if (wanted(first, end) || wanted(num_pairs + first, num_pairs + end)) {
        tasks.push_back({span, first, end});
      }
    }
  }
  return tasks;
}

}  // namespace

template <typename Dtype>
void fill_normal(typename Dtype::Stored* out, const Span* spans, int64_t num_spans) {
  const std::vector<Task> tasks = plan(spans, num_spans);
#pragma omp parallel for if (tasks.size() > 1)
  for (const Task& task : tasks) {
    const Span& span = *task.span;
    const int64_t num_pairs = (span.length + 1) / 2;
    for (int64_t j = task.first_pair; j < task.end_pair; j += kLanes) {
      const __m256 u = _mm256_max_ps(uniform(j, span.seed), _mm256_set1_ps(1e-10f));
      const __m256 radius = _mm256_sqrt_ps(-2.0f * Sleef_logf8_u10(u));
      const SinCos angle = Sleef_sincosf8_u10(2 * std::numbers::pi_v<float> *
                                              uniform(num_pairs + j, span.seed));
      emit<Dtype>(out, span, j, num_pairs, radius * angle.cos);
      emit<Dtype>(out, span, num_pairs + j, span.length, radius * angle.sin);
    }
  }
}

template void fill_normal<Float32>(float*, const Span*, int64_t);
template void fill_normal<Float16>(uint16_t*, const Span*, int64_t);
template void fill_normal<BFloat16>(uint16_t*, const Span*, int64_t);

}  // namespace poc
