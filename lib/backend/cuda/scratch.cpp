#include "backend/cuda/scratch.hpp"

namespace keel::cuda {

int64_t scratch_bytes(const DeviceInfo& /*device*/, const Operation& /*operation*/) { return 0; }

}  // namespace keel::cuda
