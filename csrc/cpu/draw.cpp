// Sampling with the network's noise. Its twin is `draw` in vllm/replay/kernels/twins.py.
// The noise is bounded, so most tokens are known to lose before theirs is computed.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels.h"
#include "philox.h"

namespace poc {
namespace {

constexpr float kLeastExponential = 0x1p-24f;
// No noise is above -ln(2^-24), which is 16.64.
constexpr float kMostNoise = 16.7f;
// The noise of a word up to kUsualWord is at most -ln(2^-8), which is 5.55.
constexpr uint32_t kUsualWord = 0xFF000000u;
constexpr float kUsualNoise = 5.6f;
constexpr int64_t kTile = 1024;

// Word 0 of Philox on the counter (step, 0, token, 0), for four tokens.
U64 first_words(uint64_t seed, uint32_t step, const uint32_t* tokens) {
  const __m128i four = _mm_loadu_si128(reinterpret_cast<const __m128i*>(tokens));
  return Philox<U64>(seed)(U64{} + step, U64{}, U64(_mm256_cvtepu32_epi64(four)), U64{})[0];
}

float noise(uint32_t word) {
  const float uniform = float(word) * 0x1p-32f + 0x1p-33f;
  return -std::log(uniform >= 1 - kLeastExponential ? kLeastExponential : -std::log(uniform));
}

// Widens the logits of a tile, and masks what lies past the row's end.
template <typename Dtype>
void widen(float* tile, const typename Dtype::Stored* from, int64_t count) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) _mm256_storeu_ps(tile + at, Dtype::load(from + at));
  typename Dtype::Stored rest[kLanes] = {};
  std::copy(from + at, from + count, rest);
  _mm256_storeu_ps(tile + at, Dtype::load(rest));
  std::fill(tile + count, tile + kTile, -INFINITY);
}

// The first of the largest logits. NaN never wins.
template <typename Dtype>
std::pair<int64_t, float> likeliest(const typename Dtype::Stored* logits, int64_t size) {
  float tile[kTile + kLanes], best = -INFINITY;
  int64_t token = 0;
  for (int64_t first = 0; first < size; first += kTile) {
    widen<Dtype>(tile, logits + first, std::min(kTile, size - first));
    __m256 tops = _mm256_set1_ps(best);
    for (int64_t at = 0; at < kTile; at += kLanes) {
      tops = _mm256_max_ps(_mm256_loadu_ps(tile + at), tops);
    }
    float top = best;
    for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
    if (top > best) {
      best = top;
      token = first + (std::find(tile, tile + kTile, top) - tile);
    }
  }
  return {token, best};
}

template <typename Dtype>
int64_t draw_row(const typename Dtype::Stored* logits, int64_t size, uint64_t seed, uint32_t step,
                 bool is_greedy) {
  auto [winner, best] = likeliest<Dtype>(logits, size);
  if (is_greedy || !std::isfinite(best)) return winner;
  uint32_t rivals[kTile + kLanes] = {uint32_t(winner)};
  best += noise(first_words(seed, step, rivals)[0]);

  float tile[kTile + kLanes];
  U64 words[kTile / 4];
  for (int64_t first = 0; first < size; first += kTile) {
    widen<Dtype>(tile, logits + first, std::min(kTile, size - first));
    const __m256 floor = _mm256_set1_ps(best - kMostNoise);
    int64_t count = 0;
    for (int64_t at = 0; at < kTile; at += kLanes) {
      unsigned lanes =
          _mm256_movemask_ps(_mm256_cmp_ps(_mm256_loadu_ps(tile + at), floor, _CMP_GE_OQ));
      for (; lanes; lanes &= lanes - 1) rivals[count++] = first + at + std::countr_zero(lanes);
    }
    for (int64_t at = 0; at < count; at += 4) words[at / 4] = first_words(seed, step, rivals + at);
    for (int64_t at = 0; at < count; ++at) {
      const uint32_t word = words[at / 4][at % 4];
      const float logit = tile[rivals[at] - first];
      if (word <= kUsualWord && logit + kUsualNoise < best) continue;
      const float score = logit + noise(word);
      if (score > best || (score == best && rivals[at] < winner)) {
        best = score;
        winner = rivals[at];
      }
    }
  }
  return winner;
}

}  // namespace

template <typename Dtype>
void draw(std::span<int64_t> out, const typename Dtype::Stored* logits, int64_t stride,
          int64_t size, const int64_t* seeds, const int64_t* steps, const bool* is_greedy) {
#pragma omp parallel for if (out.size() > 1)
  for (size_t row = 0; row < out.size(); ++row) {
    out[row] = draw_row<Dtype>(logits + row * stride, size, seeds[row], steps[row], is_greedy[row]);
  }
}

#define INSTANTIATE(Dtype)                                                              \
  template void draw<Dtype>(std::span<int64_t>, const Dtype::Stored*, int64_t, int64_t, \
                            const int64_t*, const int64_t*, const bool*)
INSTANTIATE(Float32);
INSTANTIATE(Float16);
INSTANTIATE(BFloat16);

}  // namespace poc
