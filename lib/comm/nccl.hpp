#pragma once

#include "backend/backend.hpp"
#include "comm/mesh.hpp"
#include "comm/world.hpp"

namespace keel {

// Collectives on the memory of a CUDA backend. Throws InputError in a build without NCCL's header.
Connect connect_with_nccl(World& world, Backend& backend, bool deterministic);

}  // namespace keel
