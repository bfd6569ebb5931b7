#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace keel::cpu {

// `baseline` is the instructions that every processor of its kind has: a second opinion for `keel doctor`.
enum class Vectors { best, baseline };

// Results are bit-identical from run to run for one count of threads.
std::unique_ptr<Backend> open(int threads, Vectors vectors = Vectors::best);

// Call it first in `main`: it may start the program again, because OpenMP reads its settings before `main` begins.
void shorten_idle_spinning(char** argv);

}  // namespace keel::cpu
