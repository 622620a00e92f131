// Blocks are what the driver hands out. Tensors are the parts that torch cuts from them.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "card.h"

namespace card {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 2 << 20;
// A larger write leaves zeros, so that weights and caches take none of the host's memory.
constexpr size_t kMaxWriteBytes = 16 << 20;

struct Block {
  size_t bytes;
  cudaMemoryType type;
  void* mapping;
};

struct Tensor {
  size_t bytes;
  Graph* maker;  // The graph under capture when the tensor was made, if any.
  bool written = false;
  std::map<Graph*, std::string> users = {};
};

// Never destroyed, as libraries free memory while the process exits.
auto& blocks = *new std::map<const char*, Block>;
auto& tensors = *new std::map<const char*, Tensor>;
auto& used_by_device = *new std::map<int, size_t>;

template <class T>
T* containing(std::map<const char*, T>& ranges, const void* pointer) {
  auto after = ranges.upper_bound((const char*)pointer);
  if (after == ranges.begin()) return nullptr;
  auto& [start, range] = *--after;
  return pointer < start + range.bytes ? &range : nullptr;
}

void clear(char* start, size_t bytes) {
  if (bytes < 16 * kPageBytes) return (void)memset(start, 0, bytes);
  size_t head = -(uintptr_t)start % kPageBytes, tail = (uintptr_t)(start + bytes) % kPageBytes;
  memset(start, 0, head);
  madvise(start + head, bytes - head - tail, MADV_DONTNEED);
  memset(start + bytes - tail, 0, tail);
}

// The next tensor here may be a kernel's output, which must not read as this one's values.
void free_tensor(char* start) {
  auto entry = tensors.extract(start);
  if (!entry) return;
  const Tensor& tensor = entry.mapped();
  for (auto& [graph, user] : tensor.users) graph->dangling_user = user;
  if (!tensor.written) return;
  clear(start, tensor.bytes);
  if (tensor.maker && tensor.maker == graph_under_capture())
    tensor.maker->work.push_back([start, bytes = tensor.bytes] { clear(start, bytes); });
}

}  // namespace

cudaMemoryType memory_type(const void* pointer) {
  auto held = lock();
  Block* block = containing(blocks, pointer);
  return block ? block->type : cudaMemoryTypeUnregistered;
}

size_t used_bytes() {
  auto held = lock();
  return used_by_device[current_device()];
}

cudaError_t charge(ptrdiff_t bytes) {
  auto held = lock();
  if (bytes > 0 && used_bytes() + bytes > kMemoryBytes) return last_error() = cudaErrorMemoryAllocation;
  used_by_device[current_device()] += bytes;
  return cudaSuccess;
}

void* reserve(size_t bytes, cudaMemoryType type) {
  auto held = lock();
  void* mapping = mmap(nullptr, bytes + kAlignment, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  madvise(mapping, bytes + kAlignment, MADV_NOHUGEPAGE);
  char* start = (char*)mapping + -(uintptr_t)mapping % kAlignment;
  blocks[start] = {bytes, type, mapping};
  return start;
}

void unreserve(void* pointer) {
  auto held = lock();
  if (auto entry = blocks.extract((char*)pointer))
    munmap(entry.mapped().mapping, entry.mapped().bytes + kAlignment);
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  if (cudaError_t error = charge(type == cudaMemoryTypeDevice ? bytes : 0)) return error;
  *pointer = reserve(bytes, type);
  return *pointer ? cudaSuccess : refuse(cudaErrorMemoryAllocation, "the host has no address space");
}

cudaError_t release(void* pointer) {
  auto held = lock();
  if (memory_type(pointer) == cudaMemoryTypeDevice) charge(-containing(blocks, pointer)->bytes);
  unreserve(pointer);
  return cudaSuccess;
}

void depend_on(const void* pointer, const std::string& user) {
  auto held = lock();
  // Torch keeps the memory of a tensor made under capture for as long as graphs need it.
  Tensor* tensor = containing(tensors, pointer);
  if (tensor && !tensor->maker) tensor->users[graph_under_capture()] = user;
}

void write(void* to, cudaStream_t stream, std::function<void()> work) {
  auto held = lock();
  if (Tensor* tensor = containing(tensors, to)) tensor->written = true;
  if (!is_capturing(stream)) return work();
  depend_on(to, "a copy or a fill");
  graph_under_capture()->work.push_back(work);
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  bool to_device = memory_type(to) == cudaMemoryTypeDevice;
  bool from_device = memory_type(from) == cudaMemoryTypeDevice;
  if (is_capturing(stream))
    depend_on(from, "a copy");
  else
    count(to_device == from_device ? kLaunches : to_device ? kUploads : kDownloads);
  write(to, stream, [=] {
    if (to_device && from_device && bytes > kMaxWriteBytes) return clear((char*)to, bytes);
    memmove(to, from, bytes);
  });
  return cudaSuccess;
}

void fill(void* to, const std::string& element, size_t count, cudaStream_t stream) {
  size_t bytes = count * element.size();
  write(to, stream, [=] {
    if (bytes > kMaxWriteBytes || element.find_first_not_of('\0') == element.npos)
      return clear((char*)to, bytes);
    // Each pass doubles what is written.
    memcpy(to, element.data(), element.size());
    for (size_t done = element.size(); done < bytes; done *= 2)
      memcpy((char*)to + done, to, std::min(done, bytes - done));
  });
}

}  // namespace card

// Torch's allocator tells its profiler of every tensor, across a library's border. Taking
// that function's name is how the card learns where tensors begin and end.
namespace c10 {

struct Device {
  int8_t type, index;
};

void reportMemoryUsageToProfiler(void* start, int64_t bytes, size_t, size_t, Device device) {
  constexpr int8_t kCuda = 1;
  if (device.type != kCuda) return;
  auto held = card::lock();
  if (bytes < 0) return card::free_tensor((char*)start);
  card::tensors.insert_or_assign((char*)start, card::Tensor{(size_t)bytes, card::graph_under_capture()});
}

}  // namespace c10
