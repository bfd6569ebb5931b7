#pragma once

#include <cstdint>

#include "recipe/settings.hpp"

namespace keel {

// Steps count from 1.
double learning_rate(const OptimizerSettings& settings, int64_t step);

}  // namespace keel
