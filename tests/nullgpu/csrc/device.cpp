// What the card is, and what it reports to the folder that NULLGPU_REPORT names.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "card.h"

namespace card {
namespace {

int open_report(const char* file, int flags) {
  std::string path = std::string(getenv("NULLGPU_REPORT")) + "/" + file;
  int descriptor = open(path.c_str(), flags | O_CLOEXEC);
  if (descriptor < 0) {
    perror(path.c_str());
    abort();
  }
  return descriptor;
}

}  // namespace

void count(Counter counter) {
  static auto* counts = (std::atomic<uint64_t>*)mmap(
      nullptr, 8 * kNumCounters, PROT_READ | PROT_WRITE, MAP_SHARED, open_report("counts", O_RDWR), 0);
  counts[counter]++;
}

void log_kernel(const std::string& name) {
  static int file = open_report("kernels", O_WRONLY | O_APPEND);
  dprintf(file, "%s\n", name.c_str());
}

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

int num_devices() { return atoi(getenv("NULLGPU_DEVICES")); }

int num_visible_devices() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return num_devices();
  return *list ? 1 + std::count(list, list + strlen(list), ',') : 0;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

int attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrClusterLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
  }
  return 0;
}

void* new_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return (void*)(last += 16);
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t refuse(cudaError_t error, const std::string& why) {
  fprintf(stderr, "null GPU: %s\n", why.c_str());
  return last_error() = error;
}

}  // namespace card
