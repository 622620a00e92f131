// The Philox4x32-10 generator. Its twin is vllm/fork/philox.py.
//
// A `Word` is one 64-bit integer or four. Only the low half of each counts, so the high
// halves of a result hold leftovers.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

namespace poc {

using U64 = uint64_t __attribute__((vector_size(32)));

constexpr uint32_t kPhiloxRounds = 10;

inline uint64_t multiply(uint64_t x, uint32_t by) { return uint64_t(uint32_t(x)) * by; }

inline U64 multiply(U64 x, uint32_t by) {
  return U64(_mm256_mul_epu32(__m256i(x), _mm256_set1_epi64x(by)));
}

template <typename Word>
class Philox {
 public:
  [[gnu::always_inline]] explicit Philox(uint64_t seed) {
#pragma GCC unroll 10
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      low_keys_[round] = Word{} + (uint32_t(seed) + round * 0x9E3779B9u);
      high_keys_[round] = Word{} + (uint32_t(seed >> 32) + round * 0xBB67AE85u);
    }
  }

  [[gnu::always_inline]] std::array<Word, 4> operator()(Word a, Word b, Word c, Word d) const {
#pragma GCC unroll 10
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      const Word p = multiply(a, 0xD2511F53u), q = multiply(c, 0xCD9E8D57u);
      a = (q >> 32) ^ (b ^ low_keys_[round]);
      c = (p >> 32) ^ (d ^ high_keys_[round]);
      b = q;
      d = p;
    }
    return {a, b, c, d};
  }

 private:
  Word low_keys_[kPhiloxRounds], high_keys_[kPhiloxRounds];
};

}  // namespace poc
