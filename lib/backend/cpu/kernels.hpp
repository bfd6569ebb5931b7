#pragma once

#include <string_view>

#include "backend/operations.hpp"

namespace keel::cpu {

// Runs on OpenMP's current count of threads, with the best vector instructions that the processor has.
void run_kernel(const Operation& operation, const Tensor& scratch);

// Such as "AVX2".
std::string_view vector_set();

}  // namespace keel::cpu
