// NCCL: collectives. They move and reduce real data.
#include <mutex>

#include "communicator.h"
#include "reduction.h"

using namespace pretend;
using Parts = ncclComm::Parts;

namespace {

thread_local int group_depth = 0;
thread_local std::map<cudaStream_t, std::vector<Step>> grouped;

// The factor of each pre-multiplied sum, whose op is ncclNumOps plus its place here.
std::mutex factors_lock;
auto& factors = *new std::vector<std::function<const void*()>>;

ncclResult_t submit(cudaStream_t stream, Step step) {
  ncclGroupStart();
  grouped[stream].push_back(step);
  return ncclGroupEnd();
}

// With a stride, each rank is offered a slice of its own.
auto offering(const void* data, size_t bytes, size_t stride = 0) {
  return [=](int peer) { return std::string(static_cast<const char*>(data) + peer * stride, bytes); };
}

auto side_by_side(void* result, size_t bytes, bool is_wanted = true) {
  return [=](Parts& parts) {
    for (size_t peer = 0; is_wanted && peer < parts.size(); peer++) {
      parts[peer].copy(static_cast<char*>(result) + peer * bytes, bytes);
    }
  };
}

ncclResult_t submit_reduction(std::function<std::string(int)> offer, void* result,
                              ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                              cudaStream_t stream) {
  if (!can_reduce(type)) return ncclInvalidArgument;
  if (op >= ncclNumOps) {
    std::lock_guard guard(factors_lock);
    offer = [=, factor = factors.at(op - ncclNumOps)](int peer) {
      return multiplied(offer(peer), factor(), type);
    };
  }
  return submit(stream, comm->exchange(offer, [=](Parts& parts) {
    if (result) reduce(parts, result, type, op);
  }));
}

}  // namespace

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

// The calls of one group proceed side by side, so that sends and receives can cross.
ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0) return ncclSuccess;
  for (auto& [stream, steps] : grouped) {
    pretend::enqueue(stream, [left = steps]() mutable {
      std::erase_if(left, [](Step& step) { return step(); });
      return left.empty();
    });
  }
  grouped.clear();
  return ncclSuccess;
}

// As in NCCL, the factor is read as a value of the tensors' type, whatever the caller has stored.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  std::string now(static_cast<char*>(factor), bytes_of(1, type));
  std::lock_guard guard(factors_lock);
  *op = static_cast<ncclRedOp_t>(ncclNumOps + factors.size());
  factors.push_back([=]() -> const void* { return residence == ncclScalarDevice ? factor : now.data(); });
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* data, void* result, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit_reduction(offering(data, bytes_of(count, type)), result, type, op, comm, stream);
}

ncclResult_t ncclReduce(const void* data, void* result, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclAllReduce(data, comm->rank == root ? result : nullptr, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* data, void* result, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return submit_reduction(offering(data, bytes, bytes), result, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* data, void* result, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return submit(stream, comm->exchange(offering(data, bytes), side_by_side(result, bytes)));
}

// The headers of NCCL before 2.28 do not declare these two.
extern "C" ncclResult_t ncclGather(const void* data, void* result, size_t count, ncclDataType_t type,
                                   int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  auto take = side_by_side(result, bytes, comm->rank == root);
  return submit(stream, comm->exchange(offering(data, bytes), take));
}

extern "C" ncclResult_t ncclAlltoAll(const void* data, void* result, size_t count,
                                     ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return submit(stream, comm->exchange(offering(data, bytes, bytes), side_by_side(result, bytes)));
}

ncclResult_t ncclBroadcast(const void* data, void* result, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  auto offer = offering(data, comm->rank == root ? bytes : 0);
  return submit(stream, comm->exchange(offer, [=](Parts& parts) {
    parts[root].copy(static_cast<char*>(result), bytes);
  }));
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit(stream, comm->send(peer, data, bytes_of(count, type)));
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit(stream, comm->receive(peer, data, bytes_of(count, type)));
}
