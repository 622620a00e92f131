// A launch is checked and counted. Only two of torch's kernels then do their work, because
// vLLM's host code branches on their results: fills, and comparisons with a number.
#include <cxxabi.h>

#include <cstring>
#include <map>
#include <unordered_map>

#include "card.h"

namespace card {
namespace {

using Effect = std::function<void(void** args, cudaStream_t)>;

struct Kernel {
  std::string name;
  const char* fatbin;
  bool launched = false;
  Effect effect = nullptr;
};

// Libraries register their kernels before this one's variables are initialised.
std::unordered_map<const void*, Kernel>& kernels() {
  static auto* kernels = new std::unordered_map<const void*, Kernel>;
  return *kernels;
}

thread_local std::vector<const void*> next_pointers;

template <class T>
T read(const void* at, size_t offset = 0) {
  T value;
  memcpy(&value, (const char*)at + offset, sizeof value);
  return value;
}

// A fatbin is a header and a list of images, each a header and machine code or PTX.
bool has_code_for_sm90(const char* fatbin) {
  constexpr uint16_t kMachineCode = 2;
  const char* end = fatbin + 16 + read<uint64_t>(fatbin, 8);
  for (auto* image = fatbin + 16; image < end; image += read<uint32_t>(image, 4) + read<uint64_t>(image, 8)) {
    auto arch = read<uint32_t>(image, 28);
    if (read<uint16_t>(image) == kMachineCode ? arch == 90 : arch <= 90) return true;
  }
  return false;
}

std::string demangled(const std::string& name) {
  char* text = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr);
  std::string result = text ? text : name;
  free(text);
  return result;
}

struct BFloat16 {
  uint16_t bits;
  operator float() const {
    uint32_t wide = bits << 16;
    return read<float>(&wide);
  }
};

// The arguments of torch's kernels over contiguous tensors: a count, a functor, the pointers.
template <class T>
void compare(void** args, cudaStream_t stream) {
  enum Comparison { kAtLeast, kAbove, kAtMost, kBelow };
  auto count = read<int>(args[0]);
  auto comparison = read<Comparison>(args[1]);
  float bound = read<T>(args[1], 4);
  auto* out = read<bool*>(args[2]);
  auto* in = read<T*>(args[2], 8);
  write(out, stream, [=] {
    for (int i = 0; i < count; i++) {
      bool results[] = {in[i] >= bound, in[i] > bound, in[i] <= bound, in[i] < bound};
      out[i] = results[comparison];
    }
  });
}

Effect effect_of(const std::string& name) {
  auto has = [&](const std::string& part) { return name.find(part) != name.npos; };
  if (!has("vectorized_elementwise_kernel<") && !has("unrolled_elementwise_kernel<")) return nullptr;
  if (has("WithCast")) return nullptr;
  if (has("compare_scalar_kernel<float>")) return compare<float>;
  if (has("compare_scalar_kernel<c10::BFloat16>")) return compare<BFloat16>;
  const std::map<std::string, size_t> sizes = {
      {"bool", 1}, {"signed char", 1}, {"unsigned char", 1}, {"short", 2}, {"c10::Half", 2},
      {"c10::BFloat16", 2}, {"int", 4}, {"float", 4}, {"long", 8}, {"double", 8}};
  for (auto [type, size] : sizes)
    if (has("FillFunctor<" + type + ">"))
      return [size = size](void** args, cudaStream_t stream) {
        fill(read<void*>(args[2]), std::string((char*)args[1], size), read<int>(args[0]), stream);
      };
  return nullptr;
}

bool fits(dim3 grid, dim3 block) {
  auto within = [](uint64_t size, int limit) { return 0 < size && size <= (uint64_t)attribute(limit); };
  return within(grid.x, cudaDevAttrMaxGridDimX) && within(grid.y, cudaDevAttrMaxGridDimY) &&
         within(grid.z, cudaDevAttrMaxGridDimZ) &&
         within((uint64_t)block.x * block.y * block.z, cudaDevAttrMaxThreadsPerBlock);
}

}  // namespace

void add_kernel(const void* handle, const std::string& name, const char* fatbin) {
  auto held = lock();
  kernels()[handle] = {name, fatbin};
}

void* add_kernel(const std::string& name) {
  void* handle = new_handle();
  add_kernel(handle, name, nullptr);
  return handle;
}

void pass_to_next_kernel(const void* pointer) {
  if (graph_under_capture()) next_pointers.push_back(pointer);
}

cudaError_t launch(const void* handle, dim3 grid, dim3 block, void** args, cudaStream_t stream) {
  auto held = lock();
  Kernel& kernel = kernels()[handle];
  if (!kernel.launched) {
    kernel.name = demangled(kernel.name);
    if (kernel.fatbin && !has_code_for_sm90(kernel.fatbin))
      return refuse(cudaErrorNoKernelImageForDevice, kernel.name + " has no code for sm_90");
    kernel.effect = effect_of(kernel.name);
    kernel.launched = true;
    log_kernel(kernel.name);
  }
  auto pointers = std::move(next_pointers);
  if (!fits(grid, block)) return refuse(cudaErrorInvalidValue, kernel.name + " has a grid or a block out of range");
  if (is_capturing(stream))
    for (auto* pointer : pointers) depend_on(pointer, kernel.name);
  else
    count(kLaunches);
  if (kernel.effect) kernel.effect(args, stream);
  return cudaSuccess;
}

}  // namespace card
