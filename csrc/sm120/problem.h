// The library's one argument. vllm/sm120/library.py mirrors it field by field.
#pragma once

#include <cstdint>

namespace sm120 {

// The side of a weight block, and the length of an activation group.
constexpr int kBlock = 128;

// out[i, j] = sum over blocks c, in order, of
//   a_scales[i, c] * b_scales[g, j / 128, c] * dot(a[i, block c], b[g * n + j, block c]),
// where g is the group of row i. Strides count elements.
struct Problem {
  void* out;      // [m, n rounded up to even], bfloat16 or float16
  const void* a;  // [m, k], E4M3
  const void* b;  // [num_groups * n, k], E4M3
  const float* a_scales;
  const float* b_scales;
  // Group g is rows [offsets[g], offsets[g + 1]). Null makes all rows one group.
  const int32_t* offsets;
  int64_t out_stride, a_stride, b_stride;
  // A stride of 0 shares a scale, which gives per-tensor and per-token scaling.
  int32_t a_scale_strides[2];
  int32_t b_scale_strides[3];
  int32_t m, n, k, num_groups;
  int32_t out_is_half;
};

// Why the kernels cannot take a problem, or null.
inline const char* refusal(const Problem& p) {
  const auto aligned = [](const void* pointer, int64_t stride_bytes, int bytes) {
    return pointer && reinterpret_cast<uintptr_t>(pointer) % bytes == 0 && stride_bytes % bytes == 0;
  };
  constexpr int64_t kLimit = 1 << 30;
  if (p.m < 1 || p.n < 1 || p.k < 1 || p.num_groups < 1) return "a size is not positive";
  if (p.k % kBlock) return "K is not a multiple of 128";
  if (p.num_groups > 1 && !p.offsets) return "several groups need offsets";
  if (!aligned(p.a, p.a_stride, 16) || !aligned(p.b, p.b_stride, 16))
    return "the operands' rows are not aligned to 16 bytes";
  if (!aligned(p.out, 2 * p.out_stride, 4)) return "the output's rows are not aligned to 4 bytes";
  if (!aligned(p.a_scales, 0, 4) || !aligned(p.b_scales, 0, 4)) return "the scales are not aligned";
  if (p.a_stride < p.k || p.b_stride < p.k || p.out_stride < p.n) return "rows overlap";
  // Rows and tiles are counted in 32 bits. The smallest tile is 32 by 64.
  if (p.m > kLimit || int64_t{p.num_groups} * p.n > kLimit ||
      (p.m / 32 + int64_t{p.num_groups}) * (p.n / 64 + 1) > kLimit)
    return "the problem is too large";
  return nullptr;
}

}  // namespace sm120
