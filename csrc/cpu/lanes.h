// Eight float32 lanes, moved to and from each model dtype with round-to-nearest-even.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace poc {

constexpr int64_t kLanes = 8;

struct Float32 {
  using Stored = float;
  static __m256 load(const Stored* from) { return _mm256_loadu_ps(from); }
  static __m256 round(__m256 x) { return x; }
  static void store(Stored* to, __m256 x) { _mm256_storeu_ps(to, x); }
};

struct Float16 {
  using Stored = uint16_t;
  static __m128i narrow(__m256 x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static __m256 load(const Stored* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  static __m256 round(__m256 x) { return _mm256_cvtph_ps(narrow(x)); }
  static void store(Stored* to, __m256 x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), narrow(x));
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  static __m256 load(const Stored* from) {
    const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
  }
  // The high half is the rounded value. NaNs survive: those that come from bfloat16
  // values, or that x86 makes, have an empty low half, so nothing carries.
  static __m256i biased(__m256 x) {
    const __m256i bits = _mm256_castps_si256(x);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  }
  static __m256 round(__m256 x) {
    return _mm256_castsi256_ps(_mm256_and_si256(biased(x), _mm256_set1_epi32(~0xFFFF)));
  }
  static void store(Stored* to, __m256 x) {
    const __m256i high = _mm256_srli_epi32(biased(x), 16);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
  }
};

// E4M3, clamped to its largest value. It is float16 times 256, with fewer bits.
struct Float8 {
  using Stored = uint8_t;
  static __m256 load(const Stored* from) {
    const __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
    const __m128i halves = _mm_andnot_si128(_mm_set1_epi16(0x4000), _mm_slli_epi16(codes, 7));
    return _mm256_cvtph_ps(halves) * 256.0f;
  }
  static __m256 round(__m256 x) {
    const __m256 sign = _mm256_and_ps(x, _mm256_set1_ps(-0.0f));
    const __m256 size = _mm256_min_ps(_mm256_xor_ps(x, sign), _mm256_set1_ps(448.0f));
    // Beside 2^20 times its power of two, a float32 keeps three bits after the first.
    const __m256 power = _mm256_and_ps(size, _mm256_set1_ps(__builtin_inff()));
    const __m256 large = _mm256_max_ps(power, _mm256_set1_ps(0x1p-6f)) * 0x1p20f;
    return _mm256_or_ps((size + large) - large, sign);
  }
  static void store(Stored* to, __m256 x) {
    const __m128i halves = Float16::narrow(round(x) * 0x1p-8f);
    const __m128i sign = _mm_slli_epi16(_mm_srli_epi16(halves, 15), 7);
    const __m128i codes = _mm_or_si128(_mm_srli_epi16(_mm_slli_epi16(halves, 1), 8), sign);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(codes, codes));
  }
};

// Lanes [begin, end), written from `to` onwards.
template <typename Dtype>
void store_lanes(typename Dtype::Stored* to, __m256 x, int64_t begin, int64_t end) {
  typename Dtype::Stored all[kLanes];
  Dtype::store(all, x);
  std::memcpy(to, all + begin, (end - begin) * sizeof *to);
}

}  // namespace poc
