// The MMA instructions. Each multiplies 16x32 by 32x8 in E4M3 and accumulates in FP32.
#pragma once

#include <cute/tensor.hpp>
// cute/tensor.hpp must come first.
#include <cute/atom/mma_atom.hpp>

// For plain sm_120, CUTLASS would compile its instructions to stubs without complaint.
#if defined(__CUDA_ARCH__) && !defined(CUTE_ARCH_TMA_SM90_ENABLED)
#error "Compile for sm_120f, or for sm_90a with SM120_HOPPER_TWIN"
#endif

namespace sm120 {

// The block-scaled instruction with both hardware scales at 1. GeForce cards are reported
// to run it at twice the plain one's rate. The real scales are applied in FP32 afterwards.
struct FullRateAtom {
  using Scaled = cute::SM120::BLOCKSCALED::SM120_16x8x32_TN_VS<
      cute::float_e4m3_t, cute::float_e4m3_t, float, cute::float_ue8m0_t, 32>;
  using DRegisters = float[4];
  using ARegisters = uint32_t[4];
  using BRegisters = uint32_t[2];
  using CRegisters = float[4];
  static constexpr int kMajor = 12, kLastMinor = 1;

  // CuTe takes this function's address, so it cannot be a template.
  CUTE_HOST_DEVICE static void fma(float& d0, float& d1, float& d2, float& d3, const uint32_t& a0,
                                   const uint32_t& a1, const uint32_t& a2, const uint32_t& a3,
                                   const uint32_t& b0, const uint32_t& b1, const float& c0,
                                   const float& c1, const float& c2, const float& c3) {
    const uint8_t one = 127;  // UE8M0 is a bare exponent, biased by 127.
    Scaled::fma(d0, d1, d2, d3, a0, a1, a2, a3, b0, b1, c0, c1, c2, c3, one, one);
  }
};

// The same registers on Hopper, so that an H100 can check everything but the instruction.
struct HopperTwinAtom : cute::SM89_16x8x32_F32E4M3E4M3F32_TN {
  static constexpr int kMajor = 9, kLastMinor = 0;
};

using PlainTraits =
    cute::MMA_Traits<cute::SM120_16x8x32_TN<cute::float_e4m3_t, cute::float_e4m3_t, float>>;

}  // namespace sm120

template <>
struct cute::MMA_Traits<sm120::FullRateAtom> : sm120::PlainTraits {};
template <>
struct cute::MMA_Traits<sm120::HopperTwinAtom> : sm120::PlainTraits {};
