// CUDA's driver, through which Triton and the other compilers load and launch their kernels.
#include <dlfcn.h>

#include <cstring>

#include "card.h"

using namespace card;

namespace {

// The driver and the runtime number their errors alike.
CUresult result(cudaError_t error) {
  last_error() = cudaSuccess;
  return (CUresult)error;
}

template <class T, class V>
CUresult answer(T* out, V value) {
  return (CUresult)give(out, value);
}

}  // namespace

extern "C" {

CUresult cuGetProcAddress(const char* name, void** f, int, cuuint64_t, CUdriverProcAddressQueryResult* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *f = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*f) *f = dlsym(self, name);
  return answer(status, *f ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "the null GPU refused the call"); }
CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
CUresult cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }

// Devices. A context is its device's number plus one.
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceGetCount(int* count) { return answer(count, num_visible_devices()); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return strncpy(name, kName, size), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return answer(bytes, kMemoryBytes); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return answer(value, attribute(which)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return answer(context, device + 1l); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { return answer(flags, 0), answer(active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, current_device()); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device()); }

// Memory. A handle of physical memory is its size.
CUresult cuMemGetInfo(size_t* free, size_t* total) { return (CUresult)cudaMemGetInfo(free, total); }
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) { return answer(bytes, 2 << 20); }
CUresult cuMemAddressReserve(CUdeviceptr* p, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *p = (CUdeviceptr)reserve(bytes, cudaMemoryTypeDevice);
  return *p ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemAddressFree(CUdeviceptr p, size_t) { return unreserve((void*)p), CUDA_SUCCESS; }
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  return answer(handle, bytes), result(charge(bytes));
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return result(charge(-handle)); }
// Triton's and Inductor's launchers ask this of every tensor that they pass.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute, CUdeviceptr p) {
  if (!memory_type((void*)p)) return CUDA_ERROR_INVALID_VALUE;
  pass_to_next_kernel((void*)p);
  return answer((CUdeviceptr*)out, p);
}

// Kernels. A library that is loaded from a file holds one kernel, named after that file.
CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, new_handle()); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, new_handle()); }
CUresult cuModuleGetFunction(CUfunction* f, CUmodule, const char* name) { return answer(f, add_kernel(name)); }
CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned) {
  return answer(library, add_kernel(path));
}
CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary) { return answer(count, 1); }
CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned, CUlibrary library) { return answer(kernels, library); }
CUresult cuKernelGetFunction(CUfunction* f, CUkernel kernel) { return answer(f, kernel); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return answer(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute which, CUkernel, CUdevice) { return cuFuncGetAttribute(value, which, nullptr); }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction, int, size_t) { return answer(count, 2); }
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) { return answer(count, 64); }
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
                        unsigned, CUstream s, void** args, void**) {
  return result(launch(f, {x, y, z}, {block_x, block_y, block_z}, args, s));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** args, void**) {
  return cuLaunchKernel(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, 0, c->hStream, args, nullptr);
}

}  // extern "C"
