#include <fmt/core.h>
#include <omp.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/open.hpp"
#include "backend/host_backend.hpp"
#include "core/host.hpp"

namespace keel::cpu {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(int threads, Kernels kernels)
      : HostBackend({.kind = DeviceKind::cpu,
                     .name = fmt::format("{} ({})", host::processor_name(), kernels.instructions),
                     .free_bytes = host::available_bytes(),
                     .threads = threads}),
        kernels_(kernels) {}

  void run(const Operation& operation, const Tensor& scratch) override {
    omp_set_num_threads(info().threads);  // for oneDNN too
    kernels_.run(operation, scratch);
  }

 private:
  Kernels kernels_;
};

}  // namespace

std::unique_ptr<Backend> open(int threads, Vectors vectors) {
  return std::make_unique<CpuBackend>(threads, kernels_for(vectors));
}

// GNU's idle threads spin for milliseconds. Where any other program wants a core, they then hold up the thread that
// they wait for, and a step takes seven times as long.
void shorten_idle_spinning(char** argv) {
  if (std::getenv("GOMP_SPINCOUNT") != nullptr || std::getenv("OMP_WAIT_POLICY") != nullptr) return;
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  // Started as `ld.so keel`, the program is the loader.
  if (error || getauxval(AT_BASE) == 0) return;
  setenv("GOMP_SPINCOUNT", "3000", 1);
  execv(program.c_str(), argv);
}

}  // namespace keel::cpu
