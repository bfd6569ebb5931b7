#include "backend/cuda/open.hpp"
#include "core/error.hpp"

namespace keel::cuda {

std::optional<std::string> why_no_gpu() { return "this build of Keel has no CUDA"; }

std::unique_ptr<Backend> open(int /*host_threads*/) { throw RunError("this build of Keel has no CUDA"); }

}  // namespace keel::cuda
