#pragma once

#include "backend/device_info.hpp"
#include "backend/operations.hpp"

namespace keel::cuda {

// Plain C++, so that a build with no CUDA can plan for a GPU. It reads shapes and dtypes, never addresses.
int64_t scratch_bytes(const DeviceInfo& device, const Operation& operation);

}  // namespace keel::cuda
