// The CUDA runtime: graphs, as far as the host sees them. An op runs as it is captured, on whichever
// stream, and a replay runs nothing.
#include <atomic>

#include "machine.h"

using namespace pretend;

namespace {

std::atomic<unsigned long long> open_capture{0};  // its id, or 0
std::atomic<unsigned long long> last_capture{0};

template <class Handle>
Handle handle_of(unsigned long long capture) {
  return reinterpret_cast<Handle>(capture);
}

}  // namespace

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  TRY(enter_context());
  open_capture = ++last_capture;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = handle_of<cudaGraph_t>(open_capture.exchange(0));
  return *graph ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = open_capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  if (id) *id = open_capture;
  if (graph) *graph = handle_of<cudaGraph_t>(open_capture);
  return cudaStreamIsCapturing(stream, status);
}

// torch warns of a graph that has none.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  *made = reinterpret_cast<cudaGraphExec_t>(graph);
  return enter_context();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return enter_context(); }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
