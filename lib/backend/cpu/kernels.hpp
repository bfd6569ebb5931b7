#pragma once

#include <string_view>

#include "backend/cpu/open.hpp"

namespace keel::cpu {

// All kernels, as compiled for one instruction set.
struct Kernels {
  std::string_view instructions;                                   // such as "AVX2"
  void (*run)(const Operation& operation, const Tensor& scratch);  // on OpenMP's current count of threads
};

Kernels kernels_for(Vectors vectors);

}  // namespace keel::cpu
