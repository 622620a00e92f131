// Makes `torch.equal` real. Weight perturbation asks it whether a back end has repacked a weight.
#include <dlfcn.h>

namespace at {

class Tensor;

namespace native {
namespace {

bool call(const char* library, const char* symbol, const Tensor& a, const Tensor& b) {
  void* function = dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol);
  return ((bool (*)(const Tensor&, const Tensor&))function)(a, b);
}

}  // namespace

// This takes the name of torch's function. That still runs, so that its launches and its wait
// are checked and counted. The card's memory is the host's, so torch's CPU code gives the answer.
bool cuda_equal(const Tensor& a, const Tensor& b) {
  call("libtorch_cuda.so", "_ZN2at6native10cuda_equalERKNS_6TensorES3_", a, b);
  return call("libtorch_cpu.so", "_ZN2at6native9cpu_equalERKNS_6TensorES3_", a, b);
}

}  // namespace native
}  // namespace at
