// Streams run their work at once, except under capture. A process captures one graph at a time.
#include <set>

#include "card.h"

namespace card {
namespace {

Graph* graph = nullptr;
auto& capturing_streams = *new std::set<cudaStream_t>;
auto& captured_events = *new std::set<cudaEvent_t>;

}  // namespace

Graph* graph_under_capture() { return graph; }

bool is_capturing(cudaStream_t stream) {
  auto held = lock();
  return capturing_streams.count(stream);
}

void begin_capture(cudaStream_t stream) {
  auto held = lock();
  graph = new Graph;
  capturing_streams = {stream};
}

Graph* end_capture() {
  auto held = lock();
  count(kCaptures);
  capturing_streams.clear();
  captured_events.clear();
  Graph* captured = graph;
  graph = nullptr;
  return captured;
}

cudaError_t replay(Graph* captured) {
  auto held = lock();
  // A card would use whatever lies there now, and say nothing.
  if (!captured->dangling_user.empty())
    return refuse(cudaErrorIllegalAddress,
                  "a graph is replayed, but " + captured->dangling_user + " in it uses a freed tensor");
  count(kReplays);
  for (auto& work : captured->work) work();
  return cudaSuccess;
}

void record_event(cudaEvent_t event, cudaStream_t stream) {
  auto held = lock();
  if (is_capturing(stream))
    captured_events.insert(event);
  else
    captured_events.erase(event);
}

bool is_captured(cudaEvent_t event) {
  auto held = lock();
  return captured_events.count(event);
}

void wait_for_event(cudaStream_t stream, cudaEvent_t event) {
  auto held = lock();
  if (is_captured(event)) capturing_streams.insert(stream);
}

cudaError_t synchronize(bool under_capture) {
  if (under_capture) return refuse(cudaErrorStreamCaptureUnsupported, "the host waits for work under capture");
  count(kSyncs);
  return cudaSuccess;
}

}  // namespace card
