// The C entry point. Without torch's headers it builds quickly and suits any torch.
#include "gemm.cuh"

namespace sm120 {
namespace {

#ifdef SM120_HOPPER_TWIN
using Atom = HopperTwinAtom;
#else
using Atom = FullRateAtom;
#endif

const char* message(cudaError_t error) { return error ? cudaGetErrorString(error) : nullptr; }

template <class G>
const char* launch(const Problem& problem, cudaStream_t stream) {
  int device, major, minor, num_sms;
  cudaError_t error = cudaGetDevice(&device);
  if (!error) error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (!error) error = cudaDeviceGetAttribute(&num_sms, cudaDevAttrMultiProcessorCount, device);
  if (error) return message(error);
  if (major != Atom::kMajor || minor > Atom::kLastMinor)
    return "the kernels were not built for this GPU";

  constexpr int kBytes = sizeof(typename G::Shared);
  error = cudaFuncSetAttribute(gemm<G>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error) return message(error);
  typename G::Params params = G::params(problem);
  void* arguments[] = {&params};
  const int num_blocks = cute::min(num_sms, typename G::Tiles(problem).max_num_tiles());
  return message(cudaLaunchKernel(gemm<G>, num_blocks, kLoaderThreads + kMathThreads, arguments,
                                  kBytes, stream));
}

}  // namespace

// Queues the GEMM on the current device, and returns null or what went wrong. It neither
// allocates nor waits, so a CUDA graph can capture it.
extern "C" __attribute__((visibility("default"))) const char* sm120_gemm(const Problem* problem,
                                                                         int tile_rows,
                                                                         cudaStream_t stream) {
  const char* error = refusal(*problem);
  if (error) return error;
  const bool found = with_gemm<Atom>(
      tile_rows, [&](auto gemm) { error = launch<decltype(gemm)>(*problem, stream); });
  return found ? error : "there is no tile of that height";
}

}  // namespace sm120
