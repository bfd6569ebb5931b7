#pragma once

#include <cstdint>
#include <string>

#include "core/kinds.hpp"

namespace keel {

// All that a plan may know about a device, so that it can be made on a machine that lacks it.
struct DeviceInfo {
  DeviceKind kind = DeviceKind::cpu;
  std::string name;
  int64_t free_bytes = 0;
  // An estimate of what the driver and libraries will yet take out of `free_bytes`.
  int64_t reserve_bytes = 0;
  int threads = 1;  // on the host

  // GPUs only.
  int compute_capability = 0;  // 80 for an A100, 90 for an H100
  int multiprocessors = 0;
  int64_t shared_bytes_per_block = 0;  // the most that a kernel can opt in to
};

}  // namespace keel
