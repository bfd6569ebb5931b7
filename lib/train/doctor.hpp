#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "comm/world.hpp"

namespace keel {

struct Finding {
  std::string group;  // "device", "kernels", "collectives" or "ranks"
  std::string name;
  bool passed = false;
  std::string detail;
};

struct DoctorOptions {
  std::optional<DeviceKind> device;
  Path folder;  // where ranks meet, under a launcher
};

// Carries on past failures. Under a launcher, rank 0's findings take in the others' failures.
std::vector<Finding> examine(const DoctorOptions& options, const Launch& launch);

// Checks and times each collective, and compares the ranks' speeds. Every rank calls it.
std::vector<Finding> examine_ranks(Backend& backend, World& world);

// Names each rank that is much slower than the median.
Finding compare_speeds(const std::vector<double>& speeds, const std::vector<std::string>& hosts);

// Of a large matmul in the device's usual precision, in FLOP/s.
double matmul_speed(Backend& backend);

}  // namespace keel
