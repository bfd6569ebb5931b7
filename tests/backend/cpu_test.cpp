#include "backend/cpu/open.hpp"
#include "backend/operations_suite.hpp"

namespace keel {
namespace {

// Three threads split nothing evenly.
const bool kBest = testing::register_operations_suite("Cpu", [] { return cpu::open(3); });
const bool kBaseline =
    testing::register_operations_suite("CpuBaseline", [] { return cpu::open(1, cpu::Vectors::baseline); });

}  // namespace
}  // namespace keel
