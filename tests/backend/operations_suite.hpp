#pragma once

#include <functional>
#include <memory>
#include <string>

#include "backend/backend.hpp"

namespace keel::testing {

// Adds a test for each case and dtype, which compares the backend with float64. Call it from a static initialiser.
bool register_operations_suite(const std::string& suite, const std::function<std::unique_ptr<Backend>()>& open);

}  // namespace keel::testing
