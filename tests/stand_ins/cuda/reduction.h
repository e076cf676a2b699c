// The arithmetic of NCCL's reductions, on the bytes that ranks exchange.
#pragma once

#include <nccl.h>

#include <string>
#include <vector>

namespace pretend {

size_t bytes_of(size_t count, ncclDataType_t type);
bool can_reduce(ncclDataType_t type);

// `factor` points to one value of the same type.
std::string multiplied(std::string values, const void* factor, ncclDataType_t type);

// Writes no more than the shortest part holds. An op that is not built in is a sum.
void reduce(const std::vector<std::string>& parts, void* result, ncclDataType_t type, ncclRedOp_t op);

}  // namespace pretend
