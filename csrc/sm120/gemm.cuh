// One persistent kernel for dense, grouped and per-tensor GEMMs, around CUTLASS's
// blockwise mainloop.
//
// Every tile shape walks K in the same order with the same instruction, so a row's result
// depends on neither its batch nor its tile.
//
// The groups share one TMA descriptor for the activations and one for the weights, and a
// tile is an offset into them. So there is no workspace, and no descriptor is rewritten
// while loads are in flight, which is a race in CUTLASS's own grouped kernel before 4.6.
#pragma once

#include "atoms.cuh"
// CUTLASS's headers rely on CuTe's.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/detail/blockwise_scale_layout.hpp>
#include <cutlass/detail/collective.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/sm120_mma_tma_blockwise_scaling.hpp>

#include "schedule.cuh"

namespace sm120 {

using namespace cute;

constexpr int kSharedMemoryBytes = 101376;
// Only one warp loads, but it takes a whole warpgroup to give registers to the others.
constexpr int kLoaderThreads = 128;
constexpr int kMathThreads = 256;

template <class Atom, int kRows, int kColumns, class Warps, int kStages>
struct Gemm {
  static_assert(kBlock % kColumns == 0, "a tile must lie under one weight scale");

  using TileShape = Shape<Int<kRows>, Int<kColumns>, Int<kBlock>>;
  // A warp's ldmatrix fetches two atoms' worth of weights at once.
  using Mma = decltype(make_tiled_mma(
      Atom{}, Layout<Warps>{},
      cute::Tile<Int<cute::min(kRows, 128)>, Int<16 * size<1>(Warps{})>, _32>{}));
  using RowMajor = Stride<int64_t, _1, int64_t>;
  // These only tell the mainloop how many scales a tile has; `scales` says where they are.
  using Granularity = cutlass::detail::Sm120BlockwiseScaleConfig<1, kColumns, kBlock>;
  using Swizzled = UMMA::Layout_K_SW128_Atom<uint8_t>;
  using ToRegisters = Copy_Atom<SM75_U32x4_LDSM_N, uint8_t>;
  using OneBlock = Shape<_1, _1, _1>;
  using Mainloop = cutlass::gemm::collective::CollectiveMma<
      cutlass::gemm::MainloopSm120TmaWarpSpecializedBlockwiseScaling<
          kStages, 2, OneBlock,
          cutlass::gemm::KernelTmaWarpSpecializedCooperativeBlockwiseScalingSm120<2>>,
      TileShape, float_e4m3_t, tuple<RowMajor, typename Granularity::LayoutSFA>, float_e4m3_t,
      tuple<RowMajor, typename Granularity::LayoutSFB>, Mma, SM90_TMA_LOAD, Swizzled, ToRegisters,
      identity, SM90_TMA_LOAD, Swizzled, ToRegisters, identity>;
  using Pipeline = typename Mainloop::MainloopPipeline;
  using Shared = typename Mainloop::SharedStorage;
  using Tiles = Schedule<kRows, kColumns>;
  static constexpr int kTileRows = kRows;

  static_assert(size(Mma{}) == kMathThreads, "a tile takes two warpgroups");
  static_assert(sizeof(Shared) <= kSharedMemoryBytes, "too many stages for shared memory");

  struct Params {
    typename Mainloop::Params mainloop;
    Problem problem;
  };

  CUTE_HOST_DEVICE static auto shape_of(const Problem& p) {
    return make_shape(p.m, p.num_groups * p.n, p.k, 1);
  }

  static typename Mainloop::Arguments arguments(const Problem& p) {
    return {static_cast<const float_e4m3_t*>(p.a), RowMajor{p.a_stride, {}, 0},
            static_cast<const float_e4m3_t*>(p.b), RowMajor{p.b_stride, {}, 0}};
  }

  static Params params(const Problem& p) {
    return {Mainloop::to_underlying_arguments(shape_of(p), arguments(p), nullptr), p};
  }

  // A tile's activation scales and its weight scales, each as (row, block of K, 1).
  CUTE_HOST_DEVICE static auto scales(const Problem& p, const Tile& tile) {
    const auto view = [&](const float* first, int num_rows, int64_t down, int64_t across) {
      return make_tensor(make_gmem_ptr(first), make_shape(num_rows, p.k / kBlock, 1),
                         make_stride(down, across, 0));
    };
    const int32_t *a = p.a_scale_strides, *b = p.b_scale_strides;
    const int64_t b_first = int64_t{b[0]} * tile.group + int64_t{b[1]} * (tile.column / kBlock);
    return make_tuple(view(p.a_scales + int64_t{a[0]} * tile.row, tile.num_rows, a[0], a[1]),
                      view(p.b_scales + b_first, 1, 0, b[2]));
  }

  // Past a ragged edge, TMA pads a tile with zeros or the next group's rows. `store` drops both.
  CUTE_DEVICE static void load(const Params& params, Pipeline pipeline, Shared& shared) {
    const Problem& p = params.problem;
    const auto [m, n, k, l] = shape_of(p);
    const Tensor a = params.mainloop.tma_load_a.get_tma_tensor(make_shape(m, k, l));
    const Tensor b = params.mainloop.tma_load_b.get_tma_tensor(make_shape(n, k, l));
    const auto tiles_from = [](const auto& matrix, int row, auto height) {
      return local_tile(domain_offset(make_coord(row, 0, 0), matrix),
                        make_shape(height, Int<kBlock>{}), make_coord(_, _, _));
    };
    const int num_blocks = p.k / kBlock;
    auto state = cutlass::make_producer_start_state<Pipeline>();
    Tiles tiles(p);
    Tile tile;
    for (int index = blockIdx.x; tiles.find(index, tile); index += gridDim.x) {
      const auto [a_scales, b_scales] = scales(p, tile);
      const auto inputs =
          make_tuple(tiles_from(a, tile.row, Int<kRows>{}),
                     tiles_from(b, tile.group * p.n + tile.column, Int<kColumns>{}), a_scales,
                     b_scales);
      Mainloop{}.load(params.mainloop, pipeline, state, inputs, make_coord(0, 0, _, 0),
                      make_coord_iterator(num_blocks), num_blocks, threadIdx.x, 0, shared.tensors);
      state.advance(num_blocks);
    }
    Mainloop{}.load_tail(pipeline, state);
  }

  // Straight from registers, which leaves all of shared memory to the pipeline's stages.
  template <class Sums>
  CUTE_HOST_DEVICE static void store(const Problem& p, const Tile& tile, const Sums& sums,
                                     int thread) {
    const auto places = [](int thread) {
      return Mma{}.get_thread_slice(thread).partition_C(
          make_identity_tensor(take<0, 2>(TileShape{})));
    };
    // Every thread has thread 0's pattern, shifted, so the offsets below are constants.
    const int top = get<0>(places(thread)(0)), left = tile.column + get<1>(places(thread)(0));
    uint16_t* corner = static_cast<uint16_t*>(p.out) + (tile.row + top) * p.out_stride + left;
    const auto store_as = [&](auto round) {
      CUTE_UNROLL
      for (int i = 0; i < size(sums); i += 2) {  // A thread's sums pair up along a row.
        const int row = get<0>(places(0)(i)), column = get<1>(places(0)(i));
        const auto pair = round(sums(i), sums(i + 1));
        uint32_t bits;
        memcpy(&bits, &pair, sizeof(bits));
        if (row < tile.num_rows - top && column < p.n - left)
          reinterpret_cast<uint32_t*>(corner + row * p.out_stride)[column / 2] = bits;
      }
    };
    if (p.out_is_half)
      store_as([](float x, float y) { return __floats2half2_rn(x, y); });
    else
      store_as([](float x, float y) { return __floats2bfloat162_rn(x, y); });
  }

  CUTE_DEVICE static void multiply(const Params& params, Pipeline pipeline, Shared& shared) {
    const Problem& p = params.problem;
    const int thread = threadIdx.x - kLoaderThreads, num_blocks = p.k / kBlock;
    typename Mainloop::PipelineState state;
    Tiles tiles(p);
    Tile tile;
    for (int index = blockIdx.x; tiles.find(index, tile); index += gridDim.x) {
      Tensor sums = partition_fragment_C(Mma{}, take<0, 2>(TileShape{}));
      Mainloop{}.mma(pipeline, state, sums, num_blocks, thread, shared.tensors, params.mainloop);
      state.advance(num_blocks);
      store(p, tile, sums, thread);
    }
  }
};

template <class G>
__global__ void __launch_bounds__(kLoaderThreads + kMathThreads, 1)
    gemm(const __grid_constant__ typename G::Params params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename G::Shared*>(memory);
  const int warp = cutlass::canonical_warp_idx_sync();
  const bool does_math = warp >= kLoaderThreads / 32;

  using Role = typename G::Pipeline::ThreadCategory;
  typename G::Pipeline::Params roles;
  roles.role = does_math ? Role::Consumer : warp == 0 ? Role::Producer : Role::NonParticipant;
  roles.is_leader = threadIdx.x == 0;
  roles.num_consumers = kMathThreads;
  roles.num_producers = G::Mainloop::NumProducerThreadEvents;
  roles.transaction_bytes = G::Mainloop::TmaTransactionBytes;
  typename G::Pipeline pipeline(shared.pipeline_storage, roles, typename G::OneBlock{});
  if (threadIdx.x == 0) G::Mainloop::prefetch_tma_descriptors(params.mainloop);
  __syncthreads();

  // A block starts with 168 registers a thread, and 128 * 40 + 256 * 232 = 384 * 168.
  if (does_math) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    G::multiply(params, pipeline, shared);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) G::load(params, pipeline, shared);
  }
}

// Call `body` with the kernel whose tiles have this many rows. False if there is none.
template <class Atom, class Body>
bool with_gemm(int tile_rows, Body body) {
  const auto offer = [&](auto gemm) { return gemm.kTileRows == tile_rows && (body(gemm), true); };
  return offer(Gemm<Atom, 32, 64, Shape<_2, _4, _1>, 8>{}) ||
         offer(Gemm<Atom, 64, 128, Shape<_2, _4, _1>, 4>{}) ||
         offer(Gemm<Atom, 128, 128, Shape<_4, _2, _1>, 3>{});
}

}  // namespace sm120
