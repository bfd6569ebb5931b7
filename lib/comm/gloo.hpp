#pragma once

#include "comm/mesh.hpp"
#include "comm/world.hpp"

namespace keel {

// Collectives on host memory. Throws InputError in a build without Gloo. The world must outlive the communicators.
Connect connect_with_gloo(World& world);

}  // namespace keel
