#pragma once

// Helpers that host code and CUDA kernels share.

#include <cstdint>

#ifdef __CUDACC__
#define KEEL_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KEEL_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace keel {

KEEL_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
KEEL_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace keel
