#pragma once

#include <vector>

#include "recipe/settings.hpp"
#include "recipe/types.hpp"

namespace keel::recipe {

// One source or a list of them. Each comes back with a name of its own.
Type<std::vector<Source>> sources(bool may_be_none);

}  // namespace keel::recipe
