#pragma once

#include <cstdint>

namespace keel::cpu {

struct Operand {
  const float* data;
  int64_t stride;
  bool transposed;
};

// out = a b, or out += a b, row-major, on OpenMP's threads.
void sgemm(int64_t rows, int64_t cols, int64_t depth, Operand a, Operand b, float* out, int64_t out_stride,
           bool accumulate);

}  // namespace keel::cpu
