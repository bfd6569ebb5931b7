#pragma once

// What an instruction may ask of the block that runs it.

#include <array>
#include <vector>

#include "cuda_sim/machine.hpp"

namespace keel::sim {

inline constexpr int kLanes = 32;

// What each lane brought to a meeting.
using Operands = std::array<void*, kLanes>;

// Waits for the whole warp. The last lane to arrive runs `instruction` for all.
void meet(void (*instruction)(const Operands&), void* operand);

// Ends the kernel with a fault. Nothing on the threads' stacks is destroyed.
[[noreturn]] void trap(cudaError_t error, const char* reason);

bool in_shared_memory(const void* address, size_t bytes);

struct PendingCopy {
  void* shared;
  const void* global;  // null for zeros
  size_t bytes;
};
std::vector<PendingCopy>& pending_copies();  // the running thread's

}  // namespace keel::sim
