#include "train/train.hpp"

#include "checkpoint/stored.hpp"
#include "commands.hpp"

namespace keel::app {

int train_command(const RecipeFlags& flags) { return train(load_recipe(flags.recipe, flags.overrides, look_up_model)); }

}  // namespace keel::app
