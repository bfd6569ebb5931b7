#include "train/plan.hpp"

#include "checkpoint/stored.hpp"
#include "commands.hpp"
#include "core/host.hpp"
#include "train/devices.hpp"
#include "train/gpus.hpp"
#include "train/layout.hpp"

namespace keel::app {
namespace {

// On a CPU, as if all ranks were to share this host's cores.
DeviceInfo device_here(const RunSettings& run, int ranks) {
  const auto threads = static_cast<int>(run.threads.value_or(std::max(host::usable_cores() / ranks, 1)));
  return open_backend(run.device, threads, {})->info();
}

}  // namespace

int plan_command(const PlanFlags& flags) {
  const Recipe recipe = load_recipe(flags.recipe, flags.overrides, look_up_model);
  const Settings& settings = recipe.settings;
  const Layout layout =
      layout_for(settings, flags.ranks > 0 ? flags.ranks : static_cast<int>(settings.parallel.tensor));
  if (!flags.gpu.empty() && settings.run.device == DeviceKind::cpu)
    throw InputError("--gpu contradicts run.device=cpu");

  const Planner planner(settings, flags.gpu.empty() ? device_here(settings.run, layout.ranks) : named_gpu(flags.gpu),
                        layout);
  const Plan plan = planner.plan();
  fmt::print("{}\n", flags.json ? plan_json(plan, recipe.values) : plan_table(plan, settings));
  planner.judge(plan);
  return 0;
}

}  // namespace keel::app
