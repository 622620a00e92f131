// The null GPU: H100s whose memory is host memory and whose kernels do nothing.
//
// A tensor reads as zero unless a copy or a fill wrote it. The other files put NVIDIA's
// interfaces in front of the functions here, which may be called from any thread.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace card {

constexpr char kName[] = "NVIDIA H100 80GB HBM3";
constexpr size_t kMemoryBytes = 81559ull << 20;
constexpr int kCudaVersion = 13000;

// device.cpp
// In the order of `Counts` in card.py.
enum Counter { kLaunches, kUploads, kDownloads, kSyncs, kCaptures, kReplays, kNumCounters };
void count(Counter counter);
void log_kernel(const std::string& name);
std::unique_lock<std::recursive_mutex> lock();
int num_devices();
int num_visible_devices();
int& current_device();
int attribute(int attribute);
void* new_handle();
cudaError_t& last_error();
cudaError_t refuse(cudaError_t error, const std::string& why);

// memory.cpp
cudaMemoryType memory_type(const void* pointer);
size_t used_bytes();
cudaError_t charge(ptrdiff_t bytes);
void* reserve(size_t bytes, cudaMemoryType type);
void unreserve(void* pointer);
cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type);
cudaError_t release(void* pointer);
cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream);
void fill(void* to, const std::string& element, size_t count, cudaStream_t stream);
// Runs `work`, which writes to the tensor at `to`, in the stream's order.
void write(void* to, cudaStream_t stream, std::function<void()> work);
// The graph under capture is spoilt if the tensor at `pointer` is ever freed.
void depend_on(const void* pointer, const std::string& user);

// graphs.cpp
struct Graph {
  std::vector<std::function<void()>> work;
  std::string dangling_user;  // What in the graph uses a tensor that is now freed.
};
Graph* graph_under_capture();
bool is_capturing(cudaStream_t stream);
void begin_capture(cudaStream_t stream);
Graph* end_capture();
cudaError_t replay(Graph* graph);
void record_event(cudaEvent_t event, cudaStream_t stream);
void wait_for_event(cudaStream_t stream, cudaEvent_t event);
bool is_captured(cudaEvent_t event);
cudaError_t synchronize(bool under_capture);

// kernels.cpp
// `fatbin` is null for code that was compiled for this card as the program ran.
void add_kernel(const void* handle, const std::string& name, const char* fatbin);
void* add_kernel(const std::string& name);
void pass_to_next_kernel(const void* pointer);
cudaError_t launch(const void* handle, dim3 grid, dim3 block, void** args, cudaStream_t stream);

}  // namespace card

template <class T, class V>
cudaError_t give(T* out, V value) {
  if (out) *out = (T)value;
  return cudaSuccess;
}
