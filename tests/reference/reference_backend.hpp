#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace keel::reference {

// Each operation by its definition, in float64, rounded only where a result is stored.
std::unique_ptr<Backend> open();

}  // namespace keel::reference
