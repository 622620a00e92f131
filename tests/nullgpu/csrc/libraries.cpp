// cuBLAS, NCCL, NVML and the CuTe DSL. A product or a collective counts as a launch, and writes nothing.
#include <cstdio>
#include <cstring>

#include "card.h"

using namespace card;

namespace {

struct NcclId {
  char bytes[128];
};

}  // namespace

#define LAUNCHES(name) \
  int name() { return graph_under_capture() ? 0 : (count(kLaunches), 0); }

extern "C" {

int cublasCreate_v2(void** handle) { return give(handle, new_handle()); }
int cublasLtCreate(void** handle) { return give(handle, new_handle()); }
int cublasGetMathMode(void*, int* mode) { return give(mode, 0); }
int cublasGetPointerMode_v2(void*, int* mode) { return give(mode, 0); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* count) { return give(count, 1); }
LAUNCHES(cublasDdot_v2) LAUNCHES(cublasDgemm_v2) LAUNCHES(cublasDgemmStridedBatched) LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2) LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDotEx) LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasHgemm) LAUNCHES(cublasLtMatmul)

int ncclGetVersion(int* version) { return give(version, 23007); }
const char* ncclGetErrorString(int) { return "the null GPU refused the call"; }
const char* ncclGetLastError(void*) { return ""; }
int ncclCommGetAsyncError(void*, int* error) { return give(error, 0); }
int ncclCommInitRank(void** communicator, int, NcclId, int) { return give(communicator, new_handle()); }
int ncclCommInitRankConfig(void** communicator, int, NcclId, int, void*) { return give(communicator, new_handle()); }
int ncclCommSplit(void*, int, int, void** communicator, void*) { return give(communicator, new_handle()); }
LAUNCHES(ncclAllGather) LAUNCHES(ncclAllReduce) LAUNCHES(ncclBcast) LAUNCHES(ncclBroadcast)
LAUNCHES(ncclRecv) LAUNCHES(ncclReduce) LAUNCHES(ncclReduceScatter) LAUNCHES(ncclSend)

// The DSL's own pair would ask the runtime that is linked into it, which needs a real driver.
int cuda_dialect_init_library_once(void** library, int (*init)(void**), int (*load)(void**, int)) {
  if (*library) return 0;
  if (int error = init(library)) return error;
  return load ? load(library, current_device()) : 0;
}
void cuda_dialect_unload_library_once(void**) {}

// NVML's handle of a device is its number plus one.
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, num_devices()); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* device) { return give(device, index + 1); }
int nvmlDeviceGetCudaComputeCapability(long, int* major, int* minor) { return give(major, 9), give(minor, 0); }
int nvmlDeviceGetName(long, char* name, unsigned size) { return strncpy(name, kName, size), 0; }
int nvmlDeviceGetUUID(long device, char* uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", device - 1), 0;
}
int nvmlDeviceGetMemoryInfo(long, size_t* bytes) {
  bytes[0] = kMemoryBytes, bytes[1] = kMemoryBytes - used_bytes(), bytes[2] = used_bytes();
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return give(count, 0); }
int nvmlSystemGetDriverVersion(char* version, unsigned size) { return strncpy(version, "the null GPU", size), 0; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return give(version, kCudaVersion); }
int nvmlDeviceGetP2PStatus(long, long, int, int* status) { return give(status, 0); }

}  // extern "C"
