#include "reduction.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace pretend {
namespace {

struct Bfloat16 {
  uint16_t upper_half;

  Bfloat16() = default;
  Bfloat16(float value) {
    uint32_t bits = std::bit_cast<uint32_t>(value);
    uint32_t to_nearest_even = 0x7fff + (bits >> 16) % 2;
    upper_half = value != value ? 0x7fc0 : (bits + to_nearest_even) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{upper_half} << 16); }
};

// Calls `action` with a value of the C++ type, and says whether there is such a type.
bool with_type(ncclDataType_t type, auto action) {
  switch (type) {
    case ncclInt8: action(int8_t{}); break;
    case ncclUint8: action(uint8_t{}); break;
    case ncclInt32: action(int32_t{}); break;
    case ncclUint32: action(uint32_t{}); break;
    case ncclInt64: action(int64_t{}); break;
    case ncclUint64: action(uint64_t{}); break;
    case ncclFloat16: action(_Float16{}); break;
    case ncclBfloat16: action(Bfloat16{}); break;
    case ncclFloat32: action(float{}); break;
    case ncclFloat64: action(double{}); break;
    default: return false;
  }
  return true;
}

template <class Number>
Number combine(Number left, Number right, ncclRedOp_t op) {
  switch (op) {
    case ncclProd: return left * right;
    case ncclMax: return std::max(left, right);
    case ncclMin: return std::min(left, right);
    default: return left + right;
  }
}

}  // namespace

size_t bytes_of(size_t count, ncclDataType_t type) {
  size_t size = 1;  // of the 8-bit floats
  with_type(type, [&](auto number) { size = sizeof number; });
  return count * size;
}

bool can_reduce(ncclDataType_t type) {
  return with_type(type, [](auto) {});
}

std::string multiplied(std::string values, const void* factor, ncclDataType_t type) {
  with_type(type, [&]<class Number>(Number) {
    auto* numbers = reinterpret_cast<Number*>(values.data());
    for (size_t i = 0; i < values.size() / sizeof(Number); i++) {
      numbers[i] = combine(numbers[i], *static_cast<const Number*>(factor), ncclProd);
    }
  });
  return values;
}

void reduce(const std::vector<std::string>& parts, void* result, ncclDataType_t type, ncclRedOp_t op) {
  size_t bytes = std::ranges::min_element(parts, {}, [](auto& part) { return part.size(); })->size();
  with_type(type, [&]<class Number>(Number) {
    auto of = [&](size_t rank) { return reinterpret_cast<const Number*>(parts[rank].data()); };
    for (size_t i = 0; i < bytes / sizeof(Number); i++) {
      Number total = of(0)[i];
      for (size_t rank = 1; rank < parts.size(); rank++) total = combine(total, of(rank)[i], op);
      static_cast<Number*>(result)[i] = op == ncclAvg ? Number(total / Number(parts.size())) : total;
    }
  });
}

}  // namespace pretend
