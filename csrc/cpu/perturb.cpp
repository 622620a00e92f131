// Weights plus seeded noise: Philox, Box-Muller, the sum and the cast, in one pass.
// It takes the steps of vllm/perturb/kernels/twins.py, and gives the same bits.
#include <algorithm>
#include <numbers>
#include <vector>

#include "kernels.h"
#include "philox.h"

namespace poc {
namespace {

using U32 = uint32_t __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));

constexpr int64_t kGroup = 8;  // Elements per Philox counter.
constexpr int64_t kStep = 2 * kLanes;  // Elements per vector of words.
constexpr int64_t kTile = 1024;
// A tile may begin part-way through a group, and is read and written in whole vectors.
constexpr int64_t kPadded = kTile + kStep;
constexpr int64_t kMinElementsForThreads = 1 << 14;

struct Term {
  Philox<U64> philox;
  float sigma;
};

__m256i pair(U64 even, U64 odd) {
  return _mm256_blend_epi32(__m256i(even), __m256i(odd << 32), 0xAA);
}

// The words of four groups, in the order that leaves `accumulate` none to move across lanes.
void fill_words(U32* words, uint64_t group, uint64_t name, const Term& term) {
  const U64 groups = group + U64{0, 1, 2, 3}, names = U64{} + name;
  const auto [a, b, c, d] = term.philox(groups, groups >> 32, names, names >> 32);
  words[0] = U32(_mm256_permute2x128_si256(pair(a, b), pair(c, d), 0x20));
  words[1] = U32(_mm256_permute2x128_si256(pair(a, b), pair(c, d), 0x31));
}

__m256 to_float(I32 x) { return _mm256_cvtepi32_ps(__m256i(x)); }

__m256 radius(U32 word) {
  const I32 bits = I32(to_float(I32(word >> 11 | 1))) - 0x3F3504F3;
  const __m256 m = __m256((bits & 0x7FFFFF) + 0x3F3504F3);
  const __m256 s = (m - 1.0f) / (m + 1.0f), y = s * s;
  const __m256 series = 2.0f + y * (float(2. / 3) + y * float(2. / 5));
  return _mm256_sqrt_ps(to_float(21 - (bits >> 23)) * 0.6931471805599453f - s * series);
}

void accumulate(__m256* sums, __m256 r, U32 word, float sigma) {
  const __m256 h = (to_float(I32(word & 0xFFC)) - 2046.0f) * float(std::numbers::pi / 8192);
  const __m256 y = h * h;
  const __m256 sin = h * (1.0f - y * (float(1. / 6) - y * float(1. / 120)));
  const __m256 cos = 1.0f - y * (0.5f - y * (float(1. / 24) - y * float(1. / 720)));
  const __m256 even = __m256(U32(r * (cos - sin)) ^ word << 31);
  const __m256 odd = __m256(U32(r * (cos + sin)) ^ word >> 1 << 31);
  sums[0] += sigma * _mm256_unpacklo_ps(even, odd);
  sums[1] += sigma * _mm256_unpackhi_ps(even, odd);
}

// The terms' sum for `count` elements from `index`, then zeros to the end of a vector.
float* fill_noise(__m256* sums, int64_t index, int64_t count, uint64_t name,
                  const std::vector<Term>& terms) {
  const int64_t skipped = index % kGroup, steps = (skipped + count + kStep - 1) / kStep;
  std::fill_n(sums, 2 * steps, __m256{});
  U32 words[kPadded / kStep + 1];
  __m256 radii[kPadded / kStep];
  for (const Term& term : terms) {
    // Short loops, so that the processor can overlap their long chains.
    for (int64_t i = 0; i < steps; i += 2) {
      fill_words(words + i, index / kGroup + 2 * i, name, term);
    }
    for (int64_t i = 0; i < steps; ++i) radii[i] = radius(words[i]);
    for (int64_t i = 0; i < steps; ++i) accumulate(sums + 2 * i, radii[i], words[i], term.sigma);
  }
  float* noise = reinterpret_cast<float*>(sums) + skipped;
  std::fill_n(noise + count, kLanes, 0.0f);
  return noise;
}

void divide_by_scales(float* noise, int64_t count, const float* scales, int64_t first_col,
                      int64_t shift) {
  for (int64_t i = 0; i < count;) {
    const int64_t at = (first_col + i) >> shift;
    const int64_t end = std::min(count, ((at + 1) << shift) - first_col);
    const float scale = scales[at];
    for (; i < end; ++i) noise[i] = scale == 0 ? 0 : noise[i] / scale;
  }
}

// Returns how many changed. It goes on to the end of a vector.
template <typename Dtype>
int64_t add(typename Dtype::Stored* out, const typename Dtype::Stored* base, const float* noise,
            int64_t count) {
  I32 changed = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const __m256 before = Dtype::load(base + i), sum = before + _mm256_loadu_ps(noise + i);
    changed -= Dtype::round(sum) != before;
    Dtype::store(out + i, sum);
  }
  int64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += changed[lane];
  return total;
}

template <typename Dtype>
int64_t add_strided(typename Dtype::Stored* out, const typename Dtype::Stored* base,
                    int64_t stride, const float* noise, int64_t count) {
  const int64_t whole = stride == 1 ? count / kLanes * kLanes : 0, rest = count - whole;
  int64_t changed = add<Dtype>(out, base, noise, whole);
  if (rest) {
    typename Dtype::Stored gathered[kPadded];
    for (int64_t i = 0; i < rest; ++i) gathered[i] = base[(whole + i) * stride];
    std::fill_n(gathered + rest, kLanes, 0);
    changed += add<Dtype>(gathered, gathered, noise + whole, rest);
    for (int64_t i = 0; i < rest; ++i) out[(whole + i) * stride] = gathered[i];
  }
  return changed;
}

}  // namespace

template <typename Dtype>
int64_t perturb(typename Dtype::Stored* out, const typename Dtype::Stored* base,
                std::span<const Block> blocks, const float* scales,
                std::span<const int64_t> seeds, const float* sigmas) {
  std::vector<Term> terms;
  for (size_t i = 0; i < seeds.size(); ++i) terms.push_back({Philox<U64>(seeds[i]), sigmas[i]});
  int64_t size = 0, changed = 0;
  for (const Block& block : blocks) size += block.rows * block.cols;
#pragma omp parallel reduction(+ : changed) if (size >= kMinElementsForThreads)
  for (const Block& block : blocks) {
    const int64_t tiles_per_row = (block.cols + kTile - 1) / kTile;
#pragma omp for nowait
    for (int64_t tile = 0; tile < block.rows * tiles_per_row; ++tile) {
      const int64_t row = tile / tiles_per_row, col = tile % tiles_per_row * kTile;
      const int64_t count = std::min(kTile, block.cols - col);
      const int64_t at = block.offset + row * block.row_stride + col * block.col_stride;
      __m256 sums[kPadded / kLanes];
      float* noise =
          fill_noise(sums, block.index + row * block.index_stride + col, count, block.name, terms);
      if constexpr (std::is_same_v<Dtype, Float8>) {
        const int64_t scale_row = (block.first_row + row * block.row_step) >> block.row_shift;
        divide_by_scales(noise, count, scales + block.scale_offset + scale_row * block.scale_stride,
                         block.first_col + col, block.col_shift);
      }
      changed += add_strided<Dtype>(out + at, base + at, block.col_stride, noise, count);
    }
  }
  return changed;
}

#define INSTANTIATE(Dtype)                                                                      \
  template int64_t perturb<Dtype>(Dtype::Stored*, const Dtype::Stored*, std::span<const Block>, \
                                  const float*, std::span<const int64_t>, const float*)
INSTANTIATE(Float32);
INSTANTIATE(Float16);
INSTANTIATE(BFloat16);
INSTANTIATE(Float8);

}  // namespace poc
