// Calls whose arguments do not matter. NVIDIA's headers stay out, as they declare those arguments.
#include <cstdio>

#define OK(name) \
  extern "C" int name() { return 0; }

// Libraries look these up as they load, but no rehearsed path calls them.
#define UNSUPPORTED(name) \
  extern "C" int name() { return fputs("null GPU: " #name " is not supported\n", stderr), 801; }

OK(__cudaRegisterFatBinaryEnd) OK(__cudaRegisterVar) OK(__cudaUnregisterFatBinary)
OK(cudaDeviceEnablePeerAccess) OK(cudaEventDestroy) OK(cudaEventQuery) OK(cudaFuncSetAttribute)
OK(cudaGraphDestroy) OK(cudaGraphExecDestroy) OK(cudaHostRegister) OK(cudaHostUnregister)
OK(cudaIpcCloseMemHandle) OK(cudaIpcGetMemHandle) OK(cudaKernelSetAttributeForDevice) OK(cudaLibraryUnload)
OK(cudaMemcpyToSymbol) OK(cudaStreamDestroy) OK(cudaStreamQuery) OK(cudaThreadExchangeStreamCaptureMode)

OK(cuInit) OK(cuCtxGetLimit) OK(cuCtxSetCurrent) OK(cuCtxSetLimit) OK(cuFuncSetAttribute)
OK(cuFuncSetCacheConfig) OK(cuLibraryUnload) OK(cuMemMap) OK(cuMemSetAccess) OK(cuMemUnmap) OK(cuModuleUnload)
OK(cuTensorMapEncodeIm2col) OK(cuTensorMapEncodeTiled) OK(cuCtxPopCurrent_v2) OK(cuCtxPushCurrent_v2)
OK(cuDevicePrimaryCtxRelease_v2)

OK(cublasDestroy_v2) OK(cublasLtDestroy) OK(cublasSetMathMode) OK(cublasSetPointerMode_v2)
OK(cublasSetStream_v2) OK(cublasSetWorkspace_v2)

OK(ncclCommAbort) OK(ncclCommDestroy) OK(ncclCommFinalize) OK(ncclGetUniqueId) OK(ncclGroupEnd)
OK(ncclGroupStart)

OK(nvmlInit_v2) OK(nvmlInitWithFlags) OK(nvmlShutdown) OK(nvmlDeviceGetHandleByPciBusId_v2)

UNSUPPORTED(cuLaunchCooperativeKernel) UNSUPPORTED(cuLinkAddData_v2) UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2) UNSUPPORTED(cuModuleLoadDataEx) UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemGetAddressRange_v2) UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemImportFromShareableHandle) UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemsetD32Async) UNSUPPORTED(cuStreamWriteValue32_v2) UNSUPPORTED(cuCtxResetPersistingL2Cache)
UNSUPPORTED(cuStreamSetAttribute) UNSUPPORTED(ncclCommResume) UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommWindowDeregister) UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType) UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
