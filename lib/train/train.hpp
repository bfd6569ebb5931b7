#pragma once

#include "recipe/recipe.hpp"

namespace keel {

// Starts the run in `run.dir`, or carries it on, as one rank of those that the launcher started. Returns the exit
// code of an orderly end, and throws the first cause of any other.
int train(const Recipe& recipe);

}  // namespace keel
