// The kernels' host-visible parts, run without a GPU. Prints what fails and exits with 1.
// `host_check ROWS` instead turns a Problem on stdin into that tile's kernel argument.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cstdio>
#include <random>
#include <vector>

#include "gemm.cuh"

using sm120::Problem;

static int num_failures = 0;
#define CHECK(condition) \
  ((condition) || (num_failures++ < 20 && std::printf("line %d: %s\n", __LINE__, #condition)))

// In the driver's place: its documented limits, and a descriptor that machine.py can read.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  CHECK(type == CU_TENSOR_MAP_DATA_TYPE_UINT8 && rank == 3 && dims[2] == 1);
  CHECK(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  CHECK(swizzle == CU_TENSOR_MAP_SWIZZLE_128B && box[0] == 128 && box[1] <= 256 && box[2] == 1);
  CHECK(uintptr_t(address) % 16 == 0 && strides[0] % 16 == 0 && strides[1] % 16 == 0);
  CHECK(steps[0] == 1 && steps[1] == 1 && steps[2] == 1);
  const uint64_t fields[] = {uint64_t(address), dims[0], dims[1], strides[0], box[1]};
  memcpy(map, fields, sizeof(fields));
  return CUDA_SUCCESS;
}

// vLLM's layouts. The operands and scales are never read.
static Problem problem(int m, int n, int k, int num_groups = 1, const int* offsets = nullptr) {
  alignas(16) static float memory[4];
  const int depth = k / 128, height = (n + 127) / 128;
  return {memory, memory, memory, memory, memory, offsets, n + n % 2, k, k,
          {1, m}, {height * depth, depth, 1}, m, n, k, num_groups, 1};
}

static void check_refusals() {
  const auto refuses = [](auto spoil) {
    Problem p = problem(8, 576, 256);
    spoil(p);
    return sm120::refusal(p) != nullptr;
  };
  CHECK(!refuses([](Problem&) {}));
  CHECK(refuses([](Problem& p) { p.m = 0; }));
  CHECK(refuses([](Problem& p) { p.k = 192; }));
  CHECK(refuses([](Problem& p) { p.num_groups = 2; }));
  CHECK(refuses([](Problem& p) { p.a = static_cast<const char*>(p.a) + 8; }));
  CHECK(refuses([](Problem& p) { p.b_stride += 8; }));
  CHECK(refuses([](Problem& p) { p.out_stride += 1; }));
  CHECK(refuses([](Problem& p) { p.a_stride = 128; }));
  CHECK(refuses([](Problem& p) { p.b_scales = nullptr; }));
  CHECK(refuses([](Problem& p) { p.m = 1 << 30, p.out_stride = p.n = 1 << 20; }));
}

template <class G>
void check_can_implement() {
  const int offsets[257] = {};
  for (const Problem& p : {problem(1, 576, 7168), problem(333, 2624, 6144),
                           problem(32768, 151936, 4096), problem(262144, 4096, 7168, 256, offsets)}) {
    CHECK(!sm120::refusal(p));
    // CUTLASS wants whole blocks of weights, which is what TMA's padding gives it.
    auto padded = G::shape_of(p);
    cute::get<1>(padded) = cute::round_up(cute::get<1>(padded), 128);
    CHECK(G::Mainloop::can_implement(padded, G::arguments(p)));
    G::params(p);
  }
  const Problem ragged = problem(8, 128, 192);
  CHECK(!G::Mainloop::can_implement(G::shape_of(ragged), G::arguments(ragged)));
}

template <class G>
void check_scale_layouts() {
  using Major = cute::UMMA::Major;
  using Reference = cutlass::detail::Sm120BlockwiseScaleConfig<1, 128, 128, Major::MN, Major::K>;
  const int offsets[] = {0, 70, 70, 333}, m = 333, n = 576, k = 640;
  const Problem p = problem(m, n, k, 3, offsets);
  const auto a_layout = Reference::tile_atom_to_shape_SFA(cute::make_shape(m, n, k, 1));
  const auto b_layout = Reference::tile_atom_to_shape_SFB(cute::make_shape(m, n, k, 3));
  typename G::Tiles tiles(p);
  sm120::Tile tile;
  int index = 0;
  for (; tiles.find(index, tile); ++index) {
    const auto [a, b] = G::scales(p, tile);
    CHECK(cute::size<0>(a) == tile.num_rows);
    for (int block = 0; block < k / 128; ++block) {
      for (int i = 0; i < tile.num_rows; ++i) {
        CHECK(&a(i, block, 0) - p.a_scales == tile.row + i + m * block);
        CHECK(&a(i, block, 0) - p.a_scales == a_layout(tile.row + i, block * 128, 0));
      }
      CHECK(&b(0, block, 0) - p.b_scales == (tile.group * 5 + tile.column / 128) * 5 + block);
      CHECK(&b(0, block, 0) - p.b_scales == b_layout(tile.column, block * 128, tile.group));
    }
  }
  CHECK(index > 0);
}

// Run the blocks' schedules, counting how often each element is some tile's.
template <class G>
void check_schedule(std::mt19937& random, bool offsets_are_garbage) {
  const int num_groups = 1 + random() % 40, n = 1 + random() % 400, num_blocks = 1 + random() % 9;
  std::vector<int> offsets{0}, owners;
  for (int group = 0; group < num_groups; ++group) {
    const int size = random() % 2 ? 0 : random() % 16 ? random() % 70 : random() % 1500;
    owners.insert(owners.end(), size, group);
    offsets.push_back(owners.size());
  }
  owners.push_back(-1);
  const int m = owners.size();
  if (offsets_are_garbage)
    for (int& offset : offsets) offset = random() % 2 ? random() : random() % m;
  const Problem p = problem(m, n, 128, num_groups, offsets.data());
  constexpr int kColumns = cute::size<1>(typename G::TileShape{});
  std::vector<int> counts(m * n);
  for (int block = 0; block < num_blocks; ++block) {
    typename G::Tiles tiles(p);
    sm120::Tile tile;
    for (int index = block; tiles.find(index, tile); index += num_blocks) {
      CHECK(tile.row >= 0 && tile.num_rows > 0 && tile.row + tile.num_rows <= m);
      CHECK(tile.group < num_groups && tile.column < n && tile.num_rows <= G::kTileRows);
      if (offsets_are_garbage) continue;
      CHECK(index < tiles.max_num_tiles());
      for (int row = tile.row; row < tile.row + tile.num_rows; ++row) {
        CHECK(owners[row] == tile.group);
        for (int j = tile.column; j < std::min(n, tile.column + kColumns); ++j) ++counts[row * n + j];
      }
    }
  }
  if (!offsets_are_garbage)
    for (int i = 0; i < m * n; ++i) CHECK(counts[i] == (owners[i / n] >= 0));
}

int main(int argc, char** argv) {
  if (argc > 1) {
    Problem p;
    CHECK(std::fread(&p, sizeof(p), 1, stdin) == 1 && std::getchar() == EOF && !sm120::refusal(p));
    CHECK(sm120::with_gemm<sm120::FullRateAtom>(std::atoi(argv[1]), [&](auto gemm) {
      const auto params = gemm.params(p);
      std::fwrite(&params, sizeof(params), 1, stdout);
    }));
    return num_failures > 0;
  }
  check_refusals();
  for (int rows = 1; rows <= 256; ++rows)
    sm120::with_gemm<sm120::FullRateAtom>(rows, [&](auto gemm) {
      using G = decltype(gemm);
      check_can_implement<G>();
      check_scale_layouts<G>();
      std::mt19937 random(rows);
      for (int i = 0; i < 200; ++i) check_schedule<G>(random, i % 4 == 0);
      std::printf("tile %d shared %zu\n", rows, sizeof(typename G::Shared));
    });
  return num_failures > 0;
}
