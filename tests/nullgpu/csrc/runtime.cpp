// CUDA's runtime. A call that is missing here reaches NVIDIA's library, and fails there.
#include <cstring>

#include "card.h"

using namespace card;

namespace {

thread_local cudaLaunchConfig_t pushed;

}  // namespace

extern "C" {

// What nvcc's generated code calls.
const char* __cudaRegisterFatBinary(const char** wrapper) { return wrapper[1]; }
void __cudaRegisterFunction(const char* fatbin, const void* handle, char*, const char* name) { add_kernel(handle, name, fatbin); }
int __cudaGetKernel(const void** kernel, const void* handle) { return give(kernel, handle); }
int __cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** args, size_t, cudaStream_t s) { return launch(f, grid, block, args, s); }
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream, nullptr, 0};
  return 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return 0;
}

// Devices
cudaError_t cudaPeekAtLastError() { return last_error(); }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error();
  last_error() = cudaSuccess;
  return error;
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, num_visible_devices()); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }
cudaError_t cudaSetDevice(int device) {
  if (device >= num_visible_devices()) return refuse(cudaErrorInvalidDevice, "no device " + std::to_string(device));
  return give(&current_device(), device);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, kName);
  p->uuid.bytes[15] = p->pciBusID = device;
  p->totalGlobalMem = kMemoryBytes;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->unifiedAddressing = p->canMapHostMemory = p->cooperativeLaunch = p->clusterLaunch = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** f, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return (cudaError_t)cuGetProcAddress(name, f, version, 0, (CUdriverProcAddressQueryResult*)status);
}

// Memory
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return give(total, kMemoryBytes), give(free, kMemoryBytes - used_bytes()); }
cudaError_t cudaMalloc(void** p, size_t bytes) { return allocate(p, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void** p, size_t bytes) { return allocate(p, bytes, cudaMemoryTypeHost); }
cudaError_t cudaHostAlloc(void** p, size_t bytes, unsigned) { return cudaMallocHost(p, bytes); }
cudaError_t cudaFree(void* p) { return release(p); }
cudaError_t cudaFreeHost(void* p) { return release(p); }
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) { return give(device, host); }
cudaError_t cudaGetSymbolAddress(void** p, const void* symbol) { return give(p, symbol); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  *attributes = {};
  attributes->type = memory_type(p);
  attributes->device = current_device();
  return give(&attributes->devicePointer, attributes->type ? p : nullptr);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t s) { return copy(to, from, bytes, s); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes, nullptr), cudaDeviceSynchronize();
}
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                              cudaMemcpyKind, cudaStream_t s) {
  for (size_t row = 0; row < height; row++) copy((char*)to + row * to_pitch, (char*)from + row * from_pitch, width, s);
  return cudaSuccess;
}
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t s) {
  if (!is_capturing(s)) count(kLaunches);
  return fill(to, std::string(1, byte), bytes, s), cudaSuccess;
}
cudaError_t cudaMemset(void* to, int byte, size_t bytes) { return cudaMemsetAsync(to, byte, bytes, nullptr); }
// Only kernels read a peer's memory, so any address serves.
cudaError_t cudaIpcOpenMemHandle(void** p, cudaIpcMemHandle_t, unsigned) { return give(p, new_handle()); }

// Streams and events
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0), give(greatest, -5); }
cudaError_t cudaStreamCreate(cudaStream_t* s) { return give(s, new_handle()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreate(s); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) { return cudaStreamCreate(s); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
cudaError_t cudaEventCreate(cudaEvent_t* e) { return give(e, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { return cudaEventCreate(e); }
// Benchmarks repeat a kernel until they have filled their time, so a long time keeps them short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 25); }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) { return record_event(e, s), cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned) { return wait_for_event(s, e), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return synchronize(is_capturing(s)); }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { return synchronize(is_captured(e)); }
cudaError_t cudaDeviceSynchronize() { return synchronize(graph_under_capture()); }
cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t f, void* data) { return write(nullptr, s, [=] { f(data); }), cudaSuccess; }

// Graphs
cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode) { return begin_capture(s), cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) { return give(graph, end_capture()); }
cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) { return give(status, is_capturing(s)); }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* num_dependencies) {
  give(id, graph_under_capture()), give(graph, graph_under_capture()), give(num_dependencies, 0);
  return cudaStreamIsCapturing(s, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) { return give(exec, graph); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) { return give(exec, graph); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t) { return replay((Graph*)exec); }

// Kernels
cudaError_t cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** args, size_t, cudaStream_t s) { return launch(f, grid, block, args, s); }
cudaError_t cudaLaunchCooperativeKernel(const void* f, dim3 grid, dim3 block, void** args, size_t, cudaStream_t s) { return launch(f, grid, block, args, s); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** args) { return launch(f, c->gridDim, c->blockDim, args, c->stream); }
cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void*, cudaJitOption*, void**, unsigned, cudaLibraryOption*, void**, unsigned) {
  return give(library, new_handle());
}
cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t, const char* name) { return give(kernel, add_kernel(name)); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int, size_t) { return give(count, 2); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) { return give(count, 2); }
cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*, const cudaLaunchConfig_t*) { return give(count, 64); }

}  // extern "C"
