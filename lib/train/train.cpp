#include "train/train.hpp"

#include "core/log.hpp"
#include "core/version.hpp"
#include "monitor/failure.hpp"
#include "monitor/signals.hpp"
#include "train/layout.hpp"
#include "train/run.hpp"

namespace keel {
namespace {

std::vector<std::string> agreement_on(const Recipe& recipe) {
  std::vector<std::string> lines = {fmt::format("version: {}", kVersion)};
  for (const auto& [key, value] : recipe.values) {
    // Hosts may differ in their cores, and in where they mount the folder.
    if (key != "run.threads" && key != "run.dir") lines.push_back(fmt::format("{}: {}", key, value));
  }
  return lines;
}

}  // namespace

int train(const Recipe& recipe) {
  const RunSettings& settings = recipe.settings.run;
  const Launch launch = detect_launch();
  if (launch.rank > 0) log::quieten();
  const Layout layout = layout_for(recipe.settings, launch.size);

  // The watchdog reaches the run only while there is one; the run's collectives need the world to their end.
  std::atomic<Run*> current = nullptr;
  const auto on_failure = [&](const Failure& failure) {
    report_error(failure.message);
    if (Run* run = current) run->record(failure);
  };
  World world({.launch = launch,
               .folder = Path(settings.dir) / "ranks",
               .agreement = agreement_on(recipe),
               .timeout_seconds = settings.stall_timeout,
               .on_failure = on_failure});
  signals::catch_stop_requests();  // not before: a wait for a missing rank has nothing to save
  Run run(recipe, world, layout);
  current = &run;
  try {
    const int exit_code = run.execute();
    current = nullptr;
    return exit_code;
  } catch (const std::exception& exception) {
    const Error error = as_error(exception);
    const Failure failure = world.fail(error.code(), error.what());
    on_failure(failure);  // now, since taking the run down may hang on a device
    return static_cast<int>(failure.code);
  }
}

}  // namespace keel
