// Low-rank noise, whose factors are signs. vllm/perturb/kernels/sign_twins.py defines it.
#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>
#include <vector>

#include "kernels.h"
#include "philox.h"

namespace poc {
namespace {

constexpr int64_t kGroup = 128;  // Signs per Philox counter.
constexpr uint32_t kFirstStream = 1 << 30;
constexpr uint32_t kGolden = 0x9E3779B9;
constexpr int64_t kMinRowsForThreads = 8;

// For each byte, the sign bit of a float in the lanes whose bit is set.
alignas(32) constexpr auto kSignBits = [] {
  std::array<std::array<uint32_t, kLanes>, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    for (int lane = 0; lane < kLanes; ++lane) table[byte][lane] = byte >> lane << 31;
  }
  return table;
}();

std::array<uint64_t, 2> group_bits(uint64_t seed, uint32_t group, uint32_t stream, uint64_t name) {
  const auto [a, b, c, d] = Philox<uint64_t>(seed)(group, stream, name, name >> 32);
  return {uint32_t(a) | b << 32, uint32_t(c) | d << 32};
}

// A run of signs, a bit each. It keeps them until another run is asked for, since the
// tokens of a prompt follow each other.
class Signs {
 public:
  void make(SignKey key, int64_t name, int64_t side, int64_t index, int64_t count) {
    const uint32_t stream = kFirstStream + 2 * key.component + side;
    const std::array<int64_t, 5> wanted{key.seed, stream, name, index, count};
    if (wanted == held_) return;
    held_ = wanted;
    const int64_t skipped = index % kGroup, groups = (skipped + count + kGroup - 1) / kGroup;
    words_.resize(2 * groups + 2);
    for (int64_t i = 0; i < groups; ++i) {
      std::ranges::copy(group_bits(key.seed, index / kGroup + i, stream, name), &words_[2 * i]);
    }
    if (!skipped) return;
    for (int64_t i = 0; i < 2 * groups; ++i) {
      const uint64_t* from = &words_[i + skipped / 64];
      words_[i] = (__uint128_t(from[1]) << 64 | from[0]) >> skipped % 64;
    }
  }

  // `x` times the eight signs from `at`, which is a multiple of eight.
  __m256 times(__m256 x, int64_t at) const {
    const uint8_t byte = reinterpret_cast<const uint8_t*>(words_.data())[at / kLanes];
    return _mm256_xor_ps(x, _mm256_load_ps(reinterpret_cast<const float*>(&kSignBits[byte])));
  }

 private:
  std::array<int64_t, 5> held_{};
  std::vector<uint64_t> words_;
};

// Eight elements, of which those past `left` are zeros and are not read.
template <typename Dtype>
__m256 load_some(const typename Dtype::Stored* from, int64_t left) {
  typename Dtype::Stored all[kLanes] = {};
  std::copy_n(from, std::min(left, kLanes), all);
  return Dtype::load(all);
}

template <typename Dtype>
float dot(const typename Dtype::Stored* x, int64_t count, const Signs& signs) {
  constexpr int64_t kSums = 4;  // Independent sums hide the latency of an addition.
  __m256 sums[kSums] = {};
  int64_t at = 0;
  for (; at + kSums * kLanes <= count; at += kSums * kLanes) {
    for (int64_t i = 0; i < kSums; ++i) {
      sums[i] += signs.times(Dtype::load(x + at + i * kLanes), at + i * kLanes);
    }
  }
  for (; at < count; at += kLanes) sums[0] += signs.times(load_some<Dtype>(x + at, count - at), at);
  const __m256 lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

// One of `total`'s two neighbours in Dtype, by chance. A NaN's dropped bits are empty here.
template <typename Dtype>
__m256 dithered(__m256 total, __m256 before, uint32_t place) {
  if constexpr (std::is_same_v<Dtype, Float32>) return total;
  using Words = uint32_t __attribute__((vector_size(32)));
  constexpr int kDropped = std::is_same_v<Dtype, BFloat16> ? 16 : 13;
  const Words words = (Words(before) + Words{0, 1, 2, 3, 4, 5, 6, 7} + place) * kGolden;
  return __m256((Words(total) + (words >> (32 - kDropped))) >> kDropped << kDropped);
}

// Adds each component's step times its signs, and rounds once.
template <typename Dtype>
void spread(typename Dtype::Stored* y, int64_t count, const Signs* signs,
            std::span<const float> steps, uint32_t salt) {
  const auto moved = [&](__m256 before, int64_t at) {
    __m256 total = before;
    for (size_t j = 0; j < steps.size(); ++j) total += signs[j].times(_mm256_set1_ps(steps[j]), at);
    return dithered<Dtype>(total, before, salt + uint32_t(at));
  };
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) Dtype::store(y + at, moved(Dtype::load(y + at), at));
  if (const int64_t left = count - at) {
    store_lanes<Dtype>(y + at, moved(load_some<Dtype>(y + at, left), at), 0, left);
  }
}

}  // namespace

void fill_signs(float* out, std::span<const SignKey> keys, int64_t name, int64_t side,
                int64_t index, int64_t count) {
  Signs signs;
  const __m256 ones = _mm256_set1_ps(1.0f);
  for (const SignKey& key : keys) {
    signs.make(key, name, side, index, count);
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) Float32::store(out + at, signs.times(ones, at));
    if (at < count) store_lanes<Float32>(out + at, signs.times(ones, at), 0, count - at);
    out += count;
  }
}

template <typename Dtype>
void add_members(typename Dtype::Stored* y, const typename Dtype::Stored* x,
                 const MemberRows& rows) {
#pragma omp parallel if (rows.count >= kMinRowsForThreads)
  {
    std::vector<Signs> across(rows.num_segments * rows.rank), down(across.size());
    std::vector<float> steps(rows.rank);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows.count; ++row) {
      const Token& token = rows.tokens[row / rows.per_token];
      float scale = std::bit_cast<float>(int32_t(token.scale_bits));
      const int64_t expert = rows.experts ? rows.experts[row] : 0;
      if (scale == 0 || expert < 0 || expert >= rows.num_experts) continue;
      if (rows.gates) scale *= rows.gates[row];
      for (int64_t place = 0; place < rows.num_segments; ++place) {
        const Segment& s = rows.segments[expert * rows.num_segments + place];
        const auto* input = x + row / rows.per_input * rows.x_stride + s.in_at;
        const int64_t first = place * rows.rank;
        for (int64_t j = 0; j < rows.rank; ++j) {
          across[first + j].make({token.seed, j}, s.name, 1 - s.side, s.in_index, s.in_count);
          down[first + j].make({token.seed, j}, s.name, s.side, s.out_index, s.out_count);
          steps[j] = scale * dot<Dtype>(input, s.in_count, across[first + j]);
        }
        const uint32_t salt = uint32_t(token.seed) + uint32_t(s.name) + uint32_t(s.out_index);
        spread<Dtype>(y + row * rows.y_stride + s.out_at, s.out_count, &down[first], steps, salt);
      }
    }
  }
}

template void add_members<Float32>(float*, const float*, const MemberRows&);
template void add_members<Float16>(uint16_t*, const uint16_t*, const MemberRows&);
template void add_members<BFloat16>(uint16_t*, const uint16_t*, const MemberRows&);

}  // namespace poc
