#pragma once

#include "comm/mesh.hpp"
#include "comm/world.hpp"

namespace keel {

// Collectives on host memory. Throws InputError in a build without Gloo.
Connect connect_with_gloo(World& world);

}  // namespace keel
