// x - 2(x.v)v per row, with the protocol's roundings and the twin's order of summation.
#include <sys/mman.h>

#include <algorithm>
#include <type_traits>
#include <vector>

#include "kernels.h"

namespace poc {
namespace {

constexpr int64_t kSumWidth = 256;  // SUM_WIDTH of the twin.
constexpr int64_t kGroup = 2 * kLanes;
constexpr int64_t kMinElementsForThreads = 1 << 15;
// An output this large would not be in cache for the next layer anyway.
constexpr int64_t kMinBytesToStream = 32 << 20;

// Sixteen elements. Of bfloat16 these are the even and the odd ones, which takes no
// shuffle; otherwise the first and the second eight.
struct Group {
  __m256 a, b;
};

template <typename Dtype>
constexpr bool kInterleaved = std::is_same_v<Dtype, BFloat16>;

template <typename Dtype>
Group load(const typename Dtype::Stored* from) {
  if constexpr (kInterleaved<Dtype>) {
    const __m256i both = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return {_mm256_castsi256_ps(_mm256_slli_epi32(both, 16)),
            _mm256_castsi256_ps(_mm256_and_si256(both, _mm256_set1_epi32(~0xFFFF)))};
  } else {
    return {Dtype::load(from), Dtype::load(from + kLanes)};
  }
}

template <typename Dtype>
Group load_first(const typename Dtype::Stored* from, int64_t count) {
  typename Dtype::Stored padded[kGroup] = {};
  std::copy_n(from, count, padded);
  return load<Dtype>(padded);
}

template <typename Dtype, bool kStream>
void store(typename Dtype::Stored* to, Group group) {
  const auto put = [to](int index, __m256i bits) {
    auto* address = reinterpret_cast<__m256i*>(to) + index;
    kStream ? _mm256_stream_si256(address, bits) : _mm256_storeu_si256(address, bits);
  };
  if constexpr (kInterleaved<Dtype>) {
    const __m256i even = _mm256_srli_epi32(Dtype::biased(group.a), 16);
    put(0, _mm256_blend_epi16(even, Dtype::biased(group.b), 0xAA));
  } else if constexpr (std::is_same_v<Dtype, Float16>) {
    put(0, _mm256_set_m128i(Dtype::narrow(group.b), Dtype::narrow(group.a)));
  } else {
    put(0, _mm256_castps_si256(group.a));
    put(1, _mm256_castps_si256(group.b));
  }
}

float fold(__m256 s) { return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7])); }

template <typename Dtype>
float dot(const typename Dtype::Stored* x, const Group* v, int64_t width) {
  constexpr int64_t kSums = kSumWidth / kGroup;
  Group sums[kSums] = {};
  const auto add = [&](int64_t index, Group values) {
    sums[index % kSums].a += Dtype::round(values.a * v[index].a);
    sums[index % kSums].b += Dtype::round(values.b * v[index].b);
  };
  const int64_t whole = width / kGroup;
  for (int64_t i = 0; i < whole; ++i) add(i, load<Dtype>(x + i * kGroup));
  if (width % kGroup) add(whole, load_first<Dtype>(x + whole * kGroup, width % kGroup));
  for (int64_t half = kSums / 2; half; half /= 2) {
    for (int64_t s = 0; s < half; ++s) {
      sums[s].a += sums[half + s].a;
      sums[s].b += sums[half + s].b;
    }
  }
  const auto [a, b] = sums[0];
  return kInterleaved<Dtype> ? fold(a) + fold(b) : fold(a + b);
}

template <typename Dtype, bool kStream>
void reflect_row(typename Dtype::Stored* out, const typename Dtype::Stored* x, const Group* v,
                 int64_t width) {
  const __m256 sum = Dtype::round(_mm256_set1_ps(dot<Dtype>(x, v, width)));
  const __m256 twice = Dtype::round(2.0f * sum);
  const auto reflected = [&](int64_t index, Group values) {
    return Group{values.a - Dtype::round(twice * v[index].a),
                 values.b - Dtype::round(twice * v[index].b)};
  };
  const int64_t whole = width / kGroup;
  for (int64_t i = 0; i < whole; ++i) {
    __builtin_prefetch(x + width + i * kGroup);  // The next row, while this one is written.
    store<Dtype, kStream>(out + i * kGroup, reflected(i, load<Dtype>(x + i * kGroup)));
  }
  if (const int64_t rest = width % kGroup) {
    typename Dtype::Stored last[kGroup];
    store<Dtype, false>(last, reflected(whole, load_first<Dtype>(x + whole * kGroup, rest)));
    std::copy_n(last, rest, out + whole * kGroup);
  }
}

// A large output is new memory, whose first page faults cost more than the arithmetic.
void ask_for_huge_pages(void* start, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t skipped = -address % 4096;
  madvise(reinterpret_cast<void*>(address + skipped), bytes - skipped, MADV_HUGEPAGE);
}

}  // namespace

template <typename Dtype>
void reflect(typename Dtype::Stored* out, const typename Dtype::Stored* x,
             const typename Dtype::Stored* v, int64_t num_rows, int64_t width) {
  std::vector<Group> wide_v;
  for (int64_t i = 0; i < width; i += kGroup) {
    wide_v.push_back(load_first<Dtype>(v + i, std::min(kGroup, width - i)));
  }
  const int64_t bytes = num_rows * width * sizeof *out;
  const bool aligned = width % kGroup == 0 && reinterpret_cast<uintptr_t>(out) % 32 == 0;
  const bool stream = aligned && bytes >= kMinBytesToStream;
  if (stream) ask_for_huge_pages(out, bytes);
  const auto one_row = stream ? reflect_row<Dtype, true> : reflect_row<Dtype, false>;
#pragma omp parallel if (num_rows * width >= kMinElementsForThreads)
  {
#pragma omp for nowait
    for (int64_t row = 0; row < num_rows; ++row) {
      one_row(out + row * width, x + row * width, wide_v.data(), width);
    }
    _mm_sfence();
  }
}

template void reflect<Float32>(float*, const float*, const float*, int64_t, int64_t);
template void reflect<Float16>(uint16_t*, const uint16_t*, const uint16_t*, int64_t, int64_t);
template void reflect<BFloat16>(uint16_t*, const uint16_t*, const uint16_t*, int64_t, int64_t);

}  // namespace poc
