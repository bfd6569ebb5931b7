#pragma once

#include <string>

namespace keel {

// This process's place among those that a launcher started.
struct Launch {
  std::string launcher;  // "torchrun", "Open MPI"...; empty for a process on its own
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  std::string identity;  // the same on all ranks, and as unlike another launch's as the launcher allows
};

// From the environment. Throws InputError for variables that are malformed or contradict each other.
Launch detect_launch();

// Which of `visible_gpus` GPUs is this rank's. Throws where ranks would have to share one. A rank that sees a single
// GPU takes it, since a scheduler may show each task its own.
int gpu_for(const Launch& launch, int visible_gpus);

}  // namespace keel
