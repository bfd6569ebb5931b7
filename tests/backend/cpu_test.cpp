#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "backend/cpu/open.hpp"
#include "backend/operations_suite.hpp"

namespace keel {
namespace {

// Three threads split nothing evenly.
const bool kBestVectors = testing::register_operations_suite("Cpu", [] {
  hwy::SetSupportedTargetsForTest(0);
  return cpu::open(3);
});

const bool kPlainestVectors = testing::register_operations_suite("CpuBaseline", [] {
  hwy::SetSupportedTargetsForTest(HWY_EMU128 | HWY_SCALAR);
  return cpu::open(1);
});

}  // namespace
}  // namespace keel
