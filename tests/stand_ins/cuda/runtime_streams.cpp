// The CUDA runtime: streams and events.
#include "machine.h"
#include "queue.h"

using namespace pretend;

namespace {

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return enter_context();
}

cudaError_t query(void* stream_or_event) {
  TRY(enter_context());
  return is_idle(stream_or_event) ? surface_fault() : cudaErrorNotReady;
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* made, unsigned, int) { return create(made); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  make_wait(stream, event);
  return enter_context();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned) { return create(made); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  record(event, stream);
  return enter_context();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 0;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  forget(event);
  delete reinterpret_cast<char*>(event);
  return cudaSuccess;
}
