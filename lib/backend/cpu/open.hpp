#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace keel::cpu {

// Results are bit-identical from run to run for one count of threads.
std::unique_ptr<Backend> open(int threads);

}  // namespace keel::cpu
