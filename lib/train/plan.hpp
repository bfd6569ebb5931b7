#pragma once

#include <optional>
#include <string>

#include "recipe/recipe.hpp"
#include "train/trainer.hpp"

namespace keel {

// What one rank of a run takes, from a dry run of its step and its evaluation.
struct Plan {
  DeviceInfo device;
  Layout layout;
  Choices choices;
  int64_t parameters = 0;
  ArenaUsage arena;
  int64_t bytes_sent_per_step = 0;

  // These two are estimates.
  int64_t reserve_bytes = 0;  // on a GPU, outside the arena
  int64_t host_bytes = 0;     // on the host, outside the arena

  int64_t limit = 0;
  int64_t needed() const { return arena.high_water + (device.kind == DeviceKind::cpu ? host_bytes : reserve_bytes); }
  bool fits() const { return needed() <= limit; }
};

class Planner {
 public:
  // `device.free_bytes` is what this rank may count on.
  Planner(const Settings& settings, DeviceInfo device, const Layout& layout, int rank = 0);

  // With the recipe's micro-batch size; for `auto`, the largest that fits, or 1 if none does.
  Plan plan() const;
  Plan plan_with(int64_t micro_batch_size) const;

  // Warns of what the user would regret later. Throws a MemoryError that says what would fit, if the plan does not.
  void judge(const Plan& plan) const;

 private:
  Plan largest_that_fits() const;

  const Settings& settings_;
  DeviceInfo device_;
  Layout layout_;
  int rank_;
  DType dtype_;
};

std::string plan_table(const Plan& plan, const Settings& settings);
std::string plan_json(const Plan& plan, const KeyValues& recipe);

}  // namespace keel
