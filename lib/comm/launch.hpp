#pragma once

#include <optional>
#include <string>

namespace keel {

// This process's place among those that a launcher started.
struct Launch {
  std::string launcher;  // "torchrun", "Open MPI"...; empty for a process on its own
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
};

// From the environment. Throws InputError for variables that are malformed or contradict each other.
Launch detect_launch();

// Which of `visible_gpus` GPUs is this rank's. Throws where ranks would have to share one.
int gpu_for(const Launch& launch, int visible_gpus);

}  // namespace keel
