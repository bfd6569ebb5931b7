#pragma once

// Three libraries define these: the CUDA backend, its simulated twin in the tests, and absent.cpp.

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.hpp"

namespace keel::cuda {

// Why this process has no GPU to use, or nothing if it has one. Quick, and loads no large library.
// A GPU that is present but unusable (an old driver, a build with no CUDA) counts as one: `open` then says why.
std::optional<std::string> why_no_gpu();

// Opens the first visible GPU, with its libraries loaded, or throws a RunError that names the remedy.
std::unique_ptr<Backend> open(int host_threads);

}  // namespace keel::cuda
